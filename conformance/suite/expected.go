package suite

import (
	"math"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Expected is one tensor that the reference computed.
type Expected struct {
	Name  string
	Value tensor.Tensor[float64]
	// OwnError is the reference's own rounding error on this tensor, in the case's dtype. The
	// threshold is a fixed multiple of it. It is 0 for token ids, which must be equal.
	OwnError float64
	// Shares, if not nil, gives each token its share of OwnError, which is 1 at most.
	Shares []float64
}

// IsStage reports whether the tensor is an intermediate one, which an answer may leave out.
func (e Expected) IsStage() bool {
	return e.Name != Output && e.Name != "loss" &&
		!strings.HasPrefix(e.Name, "grad.") && !strings.HasPrefix(e.Name, "trained.")
}

// Tighten sets the shares of a sequence in which a few tokens are huge. others are the same tensor as the
// reference computed it in its other precision.
func (e *Expected) Tighten(dtype string, others ...[]float64) {
	if shape := e.Value.Shape; len(shape) == 3 && (e.IsStage() || e.Name == Output) {
		e.Shares = tolerance.Shares(dtype, e.OwnError, e.Value.Data, shape[2], others...)
	}
}

// Share returns the share of OwnError that the element at an offset has.
func (e Expected) Share(offset int) float64 {
	if e.Shares == nil {
		return 1
	}
	return e.Shares[offset/(len(e.Value.Data)/len(e.Shares))]
}

// Threshold returns the largest difference that rounding explains in the element at an offset.
func (e Expected) Threshold(offset int) float64 {
	return tolerance.Threshold(e.OwnError) * e.Share(offset)
}

// Worst returns the element of an answer that comes nearest to its threshold, or goes furthest past it. The first
// NaN beats all. The answer passes if diff <= threshold. It must have as many values as are expected.
func (e Expected) Worst(got []float64) (offset int, diff, threshold float64) {
	worst := 0.0
	for i, value := range got {
		if d := math.Abs(value - e.Value.Data[i]); !(d <= worst*e.Share(i)) {
			if offset, diff, worst = i, d, d/e.Share(i); math.IsNaN(d) {
				break
			}
		}
	}
	return offset, diff, e.Threshold(offset)
}
