package conformance

import (
	"encoding/json"
	"math"
	"reflect"
	"slices"
	"time"

	jsonv2 "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Verdict is the outcome of a whole check.
type Verdict string

// The verdicts, which are exit statuses 0, 1 and 2.
const (
	VerdictPass  Verdict = "pass"
	VerdictFail  Verdict = "fail"
	VerdictError Verdict = "error" // it could not run, or checked nothing
)

// Report is the result of a check, and all that a renderer draws from.
type Report struct {
	Verdict Verdict `json:"verdict"`
	// Error says why the verdict is VerdictError.
	Error string `json:"error,omitempty"`
	// Subject is what was checked, and Reference what it was checked against.
	Subject   string `json:"subject,omitempty"`
	Reference string `json:"reference,omitempty"`
	// Environment has the versions of PyTorch and transformers that gave the reference's numbers.
	Environment suite.Environment `json:"environment,omitzero"`
	// Cautions say where the reference may not be what was meant.
	Cautions []string `json:"cautions,omitempty"`
	// Elapsed is how long the check took, if its caller timed it.
	Elapsed time.Duration `json:"-"`

	// Scope says what the verdict covers.
	Scope *Scope `json:"scope,omitempty"`

	Passed  int          `json:"passed"`
	Failed  int          `json:"failed"`
	Skipped int          `json:"skipped"`
	Groups  []Group      `json:"groups,omitempty"`
	Cases   []CaseResult `json:"cases"`
	Notes   []string     `json:"notes,omitempty"`

	// Findings are the causes that a review names. Each section below is empty unless its command ran.
	Findings []Finding `json:"findings"`
	Diagnosis
	Drift
	Diff
}

// HasDiagnosis reports whether r is a review's.
func (r *Report) HasDiagnosis() bool { return filled(r.Diagnosis) != nil }

// HasDrift reports whether r compares versions of PyTorch.
func (r *Report) HasDrift() bool { return filled(r.Drift) != nil }

// HasDiff reports whether r compares files.
func (r *Report) HasDiff() bool { return filled(r.Diff) != nil }

// filled returns nil for an empty section.
func filled[Section any](section Section) *Section {
	if reflect.ValueOf(section).IsZero() {
		return nil
	}
	return &section
}

// MarshalJSON implements json.Marshaler. It leaves out the keys of empty sections.
func (r Report) MarshalJSON() ([]byte, error) { return json.Marshal(r.encoded()) }

// MarshalJSONTo is MarshalJSON under the encoder's own options.
func (r Report) MarshalJSONTo(encoder *jsontext.Encoder) error {
	return jsonv2.MarshalEncode(encoder, r.encoded())
}

// encoded hides each section behind a pointer to it, which adds no keys when it is nil.
func (r Report) encoded() any {
	type fields Report
	return struct {
		fields
		*Diagnosis
		*Drift
		*Diff
	}{fields(r), filled(r.Diagnosis), filled(r.Drift), filled(r.Diff)}
}

// Group sums up the cases of one group in one dtype.
type Group struct {
	Name    string `json:"name"`
	DType   string `json:"dtype"`
	Passed  int    `json:"passed"`
	Failed  int    `json:"failed"`
	Skipped int    `json:"skipped"`
	// MaxDiff and Threshold are those of the case that came closest to its threshold, or went
	// furthest past it. They are NaN when no case gave numbers.
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
}

// Tally sets the verdict, the counts and the groups from the cases. Call it after changing them.
func (r *Report) Tally() {
	r.Passed, r.Failed, r.Skipped, r.Groups = 0, 0, 0, nil
	for _, result := range r.Cases {
		index := slices.IndexFunc(r.Groups, func(g Group) bool { return g.Name == result.Group && g.DType == result.DType })
		if index < 0 {
			index = len(r.Groups)
			r.Groups = append(r.Groups, Group{Name: result.Group, DType: result.DType, MaxDiff: judge.NoNumber, Threshold: judge.NoNumber})
		}
		r.Groups[index].add(result)
	}
	for _, group := range r.Groups {
		r.Passed += group.Passed
		r.Failed += group.Failed
		r.Skipped += group.Skipped
	}
	switch {
	case r.Failed > 0:
		r.Verdict, r.Error = VerdictFail, ""
	case r.Passed > 0:
		r.Verdict, r.Error = VerdictPass, ""
	default:
		r.Verdict, r.Error = VerdictError, "no case was checked"
	}
}

func (g *Group) add(result CaseResult) {
	switch result.Status {
	case Skipped:
		g.Skipped++
		return
	case Passed:
		g.Passed++
	default:
		g.Failed++
	}
	if math.IsNaN(float64(g.Threshold)) || judge.Severity(result.MaxDiff, result.Threshold) > judge.Severity(g.MaxDiff, g.Threshold) {
		g.MaxDiff, g.Threshold = result.MaxDiff, result.Threshold
	}
}

// Diagnosis is the section of a Report that a review adds.
type Diagnosis struct {
	Checklist []ChecklistLine `json:"checklist"`
	// Proof says how closely PyTorch with the findings' changes matches the block. It may be empty.
	Proof string `json:"proof"`
	// Skips lists what was not judged, so that partial cover is never taken for full.
	Skips []Skip `json:"skips"`
	// ErrorByLayer is given for a quantised graph.
	ErrorByLayer []LayerError `json:"error_by_layer,omitempty"`
	// Predictions is given for a GGUF file.
	Predictions *Predictions `json:"predictions,omitempty"`
	// Steps are those that a port showed of one case. Precision says how it rounds, unless all is in float32.
	Steps     []Step `json:"steps,omitempty"`
	Precision string `json:"precision,omitempty"`

	// Built is the call that made a PyTorch class. Design, Config, Constructor and WeightMap say what it was found to be.
	Built       string        `json:"built,omitempty"`
	Design      *Design       `json:"design,omitempty"`
	Config      *suite.Config `json:"config,omitempty"`
	Constructor string        `json:"constructor,omitempty"`
	WeightMap   []WeightRole  `json:"weight_map,omitempty"`
}

// Skip is one reason for which cases were not judged, and how many.
type Skip struct {
	Ending Ending `json:"ending,omitempty"`
	Reason string `json:"reason"`
	Cases  int    `json:"cases"`
}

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

// Drift is the section of a Report that says which PyTorch versions changed a result.
type Drift struct {
	// LastGood, FirstBad, Kind and Stage repeat the earliest boundary. They are empty when there is none.
	LastGood string `json:"last_good"`
	FirstBad string `json:"first_bad"`
	Kind     string `json:"kind"`
	Stage    string `json:"stage"`
	// Conclusion is the answer in one sentence.
	Conclusion string `json:"conclusion"`
	// Boundaries has one entry for each cause, oldest first, so two may lie between the same versions.
	Boundaries []Boundary `json:"boundaries"`
	// Versions are those that were run or could not be, oldest first.
	Versions []DriftVersion `json:"versions"`
	// Matrix has one row for each group of cases, and in it one cell for each of Versions.
	Matrix []DriftRow `json:"matrix"`
	// Installs counts the environments that were not yet in the cache.
	Installs int `json:"installs"`
}

// Kinds of Boundary, which are also statuses of a DriftCell.
const (
	// DriftBehaviour is a difference beyond the threshold, NaN against a number, another shape, or an
	// error against a result.
	DriftBehaviour = "behaviour"
	// DriftRounding is a difference in the bits that stays within the threshold.
	DriftRounding = "rounding"
)

// Further statuses of a DriftCell.
const (
	DriftSame     = "same"
	DriftUnstable = "unstable" // the version disagreed with itself
	DriftSkipped  = "skipped"  // the version could not be installed or run
)

// Boundary is one change between two versions, with every case that it moved.
type Boundary struct {
	LastGood string `json:"last_good"`
	FirstBad string `json:"first_bad"`
	Kind     string `json:"kind"`
	// Stage is the first stage that moved in Case.
	Stage string `json:"stage"`
	// Summary says what changed and by how much.
	Summary string `json:"summary"`
	// Untested are the versions between LastGood and FirstBad that gave no usable answer. The change may
	// have come with any of them.
	Untested []string `json:"untested"`
	// Case is the smallest of Cases. MaxDiff and Threshold are its own, and NaN where a size means nothing.
	Case      string   `json:"case"`
	MaxDiff   float64  `json:"max_diff"`
	Threshold float64  `json:"threshold"`
	Cases     []string `json:"cases"`
	// Environment is what else changed between the two versions.
	Environment []EnvironmentChange `json:"environment"`
	// Reproducer is nil when no standalone script showed the change.
	Reproducer *Reproducer `json:"reproducer"`
}

// EnvironmentChange is a library or setting, other than PyTorch, that differs across a Boundary.
type EnvironmentChange struct {
	Name string `json:"name"`
	Good string `json:"good"`
	Bad  string `json:"bad"`
}

// Reproducer is a Python script that needs only PyTorch, with what it printed on each side of a Boundary.
type Reproducer struct {
	File       string `json:"file"`
	Script     string `json:"script"`
	GoodPrints string `json:"good_prints"`
	BadPrints  string `json:"bad_prints"`
}

// DriftVersion is one column of the matrix.
type DriftVersion struct {
	Version     string            `json:"version"`
	Python      string            `json:"python"`
	Environment map[string]string `json:"environment"`
	// Skipped says why the version could not be installed or run.
	Skipped string `json:"skipped,omitempty"`
}

// DriftRow is how one group of cases fared in each version.
type DriftRow struct {
	Group string      `json:"group"`
	Cells []DriftCell `json:"cells"`
}

// DriftCell is one group of cases in one version.
type DriftCell struct {
	// Status compares the version with the one before it.
	Status string `json:"status"`
	// Text is a word or two for what the version gave: "ok", "NaN", "raises" or "wrong".
	Text string `json:"text"`
}
