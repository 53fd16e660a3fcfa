package conformance

import "github.com/torchparity/torchparity/goblock/tensor"

// Diff is the part of a Report that compares two tensor files, or two fixture folders.
// The Report's cases are then the tensors of the files, or the cases of the folders.
type Diff struct {
	// Summary is the outcome in one sentence.
	Summary string `json:"summary"`
	// Tensors lists every tensor that is not bit for bit the same on both sides, the failing ones first.
	Tensors []TensorDiff `json:"tensors"`
}

// Difference is the way in which two tensors of one name differ.
type Difference string

// The differences. The first three pass.
const (
	Identical     Difference = "identical"
	EqualValues   Difference = "equal values" // in other bits: another dtype, or the sign of a zero
	Rounding      Difference = "rounding"     // within the threshold of a fixture
	OtherValues   Difference = "values"
	Transposed    Difference = "transposed"
	OtherShape    Difference = "shape"
	OnlyInA       Difference = "only in A"
	OnlyInB       Difference = "only in B"
	NotComparable Difference = "not compared"
)

// TensorDiff compares the tensors of one name.
type TensorDiff struct {
	Name    string     `json:"name"`
	Status  Status     `json:"status"`
	Kind    Difference `json:"kind"`
	Message string     `json:"message,omitempty"`
	// A or B is nil for a tensor that is on one side only.
	A *DiffSide `json:"a"`
	B *DiffSide `json:"b"`

	// Differing counts the elements whose values differ, NaNMismatches among them. A NaN equals a NaN.
	Differing     int `json:"differing"`
	NaNMismatches int `json:"nan_mismatches"`
	// The largest differences where neither value is NaN: absolute, relative to the larger value, and in steps of
	// the coarser dtype. They are NaN when no values were compared. For a transposed tensor, B is first turned back.
	MaxAbs float64 `json:"max_abs"`
	MaxRel float64 `json:"max_rel"`
	MaxULP float64 `json:"max_ulp"`
	// Index is that of the first NaN mismatch, or else of the largest absolute difference. It is nil if none differs.
	Index []int `json:"index"`
}

// DiffSide is one of the two tensors.
type DiffSide struct {
	DType string       `json:"dtype"`
	Shape tensor.Shape `json:"shape"`
	// Value is the element at TensorDiff.Index, or NaN if there is no index.
	Value float64 `json:"value"`
}
