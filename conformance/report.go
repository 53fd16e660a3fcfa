package conformance

import (
	"encoding/json"
	"math"
	"reflect"
	"slices"
	"time"

	jsonv2 "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Verdict is the outcome of a whole check.
type Verdict string

// The verdicts, which are exit statuses 0, 1 and 2.
const (
	VerdictPass  Verdict = "pass"
	VerdictFail  Verdict = "fail"
	VerdictError Verdict = "error" // it could not run, or checked nothing
)

// Status is the outcome of one case or one tensor.
type Status string

// The statuses.
const (
	Passed  Status = "pass"
	Failed  Status = "fail"
	Skipped Status = "skip"
)

// Number is a float64 that JSON shows as null when it is not finite.
type Number float64

// MarshalJSON implements json.Marshaler.
func (n Number) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(n)) || math.IsInf(float64(n), 0) {
		return []byte("null"), nil
	}
	return json.Marshal(float64(n))
}

// UnmarshalJSON reads null as NaN.
func (n *Number) UnmarshalJSON(data []byte) error {
	*n = Number(math.NaN())
	return json.Unmarshal(data, (*float64)(n))
}

// Report is the result of a check, and all that a renderer draws from.
type Report struct {
	Verdict Verdict `json:"verdict"`
	// Error says why the verdict is VerdictError.
	Error string `json:"error,omitempty"`
	// Subject is what was checked, and Reference what it was checked against.
	Subject   string `json:"subject,omitempty"`
	Reference string `json:"reference,omitempty"`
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

// CaseResult is the outcome of one case in one dtype.
type CaseResult struct {
	Name   string `json:"name"`
	Group  string `json:"group,omitempty"`
	DType  string `json:"dtype"`
	Status Status `json:"status"`
	// MaxDiff and Threshold are the output's; where gradients or trained weights are asked for too,
	// they are those of the tensor that did worst. They are NaN when nothing could be compared.
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
	// Message says why the case was skipped, or why it failed other than by its numbers.
	Message string `json:"message,omitempty"`
	// Log is the end of the program's output, for a failure that has a Message.
	Log string `json:"log,omitempty"`
	// Stages holds every tensor that was compared, in the order computed.
	Stages []StageResult `json:"stages,omitempty"`
	// Divergence is set for a failing case whose answer could be compared.
	Divergence *Divergence `json:"divergence,omitempty"`
	// Rerun is a command that runs this case alone.
	Rerun string `json:"rerun,omitempty"`
	// Unread names the weights that the implementation never asked for.
	Unread []string `json:"unread,omitempty"`
}

// StageResult compares one tensor: a stage, the output or a gradient.
type StageResult struct {
	Name      string `json:"name"`
	Status    Status `json:"status"`
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
	// Message is set when the tensor is missing or misshapen.
	Message string `json:"message,omitempty"`
}

// Divergence is the first tensor of a case that differs, and its worst element.
type Divergence struct {
	Stage     string `json:"stage"`
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
	// Index is nil, and the case has a Message, when the tensor is missing or misshapen.
	Index []int     `json:"index"`
	Got   Number    `json:"got"`
	Want  Number    `json:"want"`
	Map   *ErrorMap `json:"-"`
}

// ErrorMap is the size of the error over position (rows) and feature (columns), at the worst over
// the batch. For attention weights the columns are keys. Large tensors are pooled, by their
// maximum, into at most 64 by 64 cells.
type ErrorMap struct {
	// RowAxis and ColumnAxis name the axes, and Rows and Columns give their sizes before pooling.
	RowAxis, ColumnAxis string
	Rows, Columns       int
	// Cells is indexed by row, then column. A NaN in the answer is +Inf here.
	Cells [][]float64
}

// Tally sets the verdict, the counts and the groups from the cases. Call it after changing them.
func (r *Report) Tally() {
	r.Passed, r.Failed, r.Skipped, r.Groups = 0, 0, 0, nil
	for _, result := range r.Cases {
		index := slices.IndexFunc(r.Groups, func(g Group) bool { return g.Name == result.Group && g.DType == result.DType })
		if index < 0 {
			index = len(r.Groups)
			r.Groups = append(r.Groups, Group{Name: result.Group, DType: result.DType, MaxDiff: noNumber, Threshold: noNumber})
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
	if math.IsNaN(float64(g.Threshold)) || severity(result.MaxDiff, result.Threshold) > severity(g.MaxDiff, g.Threshold) {
		g.MaxDiff, g.Threshold = result.MaxDiff, result.Threshold
	}
}

// noNumber stands where nothing was measured.
var noNumber = Number(math.NaN())

// severity is a difference as a multiple of its threshold. NaN is worse than any number.
func severity(diff, threshold Number) float64 {
	switch {
	case diff == 0:
		return 0
	case math.IsNaN(float64(diff)):
		return math.Inf(1)
	}
	return float64(diff / threshold)
}
