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
