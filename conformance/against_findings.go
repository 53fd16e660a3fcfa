package conformance

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Explainer can run a reference module again, with edits. It proposes, and the review judges.
type Explainer interface {
	Explain(ctx context.Context, q Question) (*Explanation, error)
	// Zeroed runs the reference on a case with some of its weights set to zero.
	Zeroed(ctx context.Context, c *suite.Case, weights []string) (Edited, error)
}

// Question asks why some answers differ from the reference's.
type Question struct {
	// Wrong has the clearest first. An edit should leave the Right ones as they are.
	Wrong, Right []Outcome
	// Suspects are the modules that the answer's other tensors leave in doubt. It is nil if they say nothing.
	Suspects []string
}

// Outcome is an answer's output, and how far it may be from the reference's.
type Outcome struct {
	Case      *suite.Case
	Output    tensor.Tensor[float64]
	Threshold float64
}

// Explanation is what an Explainer proposes.
type Explanation struct {
	Causes []Cause
	// Layers are the paths of the reference's layers, in order.
	Layers []string
	// Edited holds the outputs of the reference with every edit, by the ID of a wrong case.
	Edited map[string]Edited
	// Got and Want are the first values inside the two modules that differ, if they can be laid side by side.
	Got, Want tensor.Tensor[float64]
}

// Edited is an output in float64, and in float32 or the case's half precision.
type Edited struct{ Truth, Rough tensor.Tensor[float64] }

// Cause is one edit or, with the ID Unexplained, the place where what is left begins. With the ID of
// reduced precision, it is the step at which a class loses that.
type Cause struct {
	Finding
	// What follows "as if". The ID is empty unless the catalogue has a name for it.
	What string `json:"what"`
}

// explain names the causes of the failing cases, and of those that pass faintly.
func (a *against) explain(ctx context.Context) (findings []Finding, proof string, err error) {
	wrong := slices.DeleteFunc(a.failing(), func(t *trial) bool { return t.result.Message != "" })
	isFaint := len(a.failing()) == 0
	if isFaint {
		wrong = slices.DeleteFunc(slices.Clone(a.trials), func(t *trial) bool { return !a.isFaint(t) })
	}
	if len(wrong) == 0 {
		return a.unusable(), "", nil
	}
	// The first that stands well clear of rounding is the plainest to trace.
	slices.SortStableFunc(wrong, func(a, b *trial) int { return cmp.Compare(min(b.loudness(), 1e3), min(a.loudness(), 1e3)) })
	place := a.locate(wrong)
	if a.placeOf != nil {
		if place, err = a.placeOf(wrong); err != nil {
			return nil, "", err
		}
	}
	said := &Explanation{}
	if a.Against.Explainer != nil {
		if said, err = a.Against.Explainer.Explain(ctx, a.question(wrong, place.Suspects)); err != nil {
			return nil, "", err
		}
	}

	if len(said.Edited) == 0 && place.Stage == "" && !isFaint && a.takesWeights() {
		if place = a.findLayer(ctx, wrong[0], said.Layers); place.Layer != "" {
			if said, err = a.Against.Explainer.Explain(ctx, a.question(wrong, place.Suspects)); err != nil {
				return nil, "", err
			}
		}
	}

	worst, tried := a.prove(wrong, said.Edited)
	isProved := len(worst) > 0
	if isFaint && (!isProved || len(worst) < tried) {
		return nil, "", nil
	}
	left := Cause{}
	for _, cause := range said.Causes {
		switch {
		case cause.ID == Unexplained || cause.ID == fault.ReducedPrecision.ID:
			left = cause
		case isProved:
			findings = append(findings, edited(cause, place))
		}
	}
	for _, t := range wrong {
		if isFaint && t.reproduced {
			t.result.Status, t.result.Message = Failed, ""
		}
	}
	unreproduced := slices.DeleteFunc(slices.Clone(wrong), func(t *trial) bool { _, ran := said.Edited[t.ID()]; return t.reproduced || isProved && !ran })
	if len(unreproduced) > 0 {
		findings = append(findings, a.unexplained(ctx, unreproduced, left, said, place, len(findings) > 0))
	}
	return append(findings, a.unusable()...), proofOf(worst, len(wrong), tried, len(findings)-min(len(unreproduced), 1)), nil
}

// loudness returns the answer's largest difference over the reference's own, in float32 or its half precision.
func (t *trial) loudness() float64 {
	ownError := t.Expected[0].OwnError * max(1, tolerance.Of(t.Config.DType).FinerThan(suite.Float32))
	if ratio := float64(t.result.MaxDiff) / ownError; !math.IsNaN(ratio) && !math.IsInf(ratio, 0) {
		return ratio
	}
	return 0 // no edit can be fitted to NaN, so any other case is a better start
}

// quickToSearch is the most weights of a reference whose edits take a few seconds to try.
const quickToSearch = 5_000_000

// isFaint reports whether a case passes with more error than most correct code has. Long sums in float32 can
// have a few times the reference's. In float64 any error is suspect, but a large model is searched only for one that
// float32 would show too.
func (a *against) isFaint(t *trial) bool {
	if t.inFloat32 {
		count := 0
		for _, weight := range t.Weights {
			count += weight.Shape.Len()
		}
		return count <= quickToSearch || a.Module != nil || t.loudness() > faintFrom
	}
	return t.result.Status == Passed && t.Config.DType == suite.Float32 && t.loudness() > 4*faintFrom
}

func (a *against) question(wrong []*trial, suspects []string) Question {
	q := Question{Suspects: suspects}
	outcome := func(t *trial) Outcome {
		return Outcome{t.Case, t.answer.Tensors[suite.Output], float64(t.result.Threshold)}
	}
	for _, t := range wrong {
		q.Wrong = append(q.Wrong, outcome(t))
	}
	for _, t := range a.trials {
		if t.result.Status == Passed && !slices.Contains(wrong, t) && !t.HasTag(suite.Extreme) && t.Config.DType != suite.Float64 {
			q.Right = append(q.Right, outcome(t))
		}
	}
	return q
}

// prove judges each wrong answer against the edited reference, by that one's own rounding.
func (a *against) prove(wrong []*trial, edited map[string]Edited) (reproduced []CaseResult, tried int) {
	for _, t := range wrong {
		outputs, ran := edited[t.ID()]
		if !ran || !outputs.Truth.Shape.Equal(t.Expected[0].Value.Shape) {
			continue
		}
		tried++
		// An edit must do more than bring a faint error just within the threshold.
		if result := a.judgeBy(outputs, t.Case, t.answer); result.Status == Passed && result.MaxDiff < t.result.MaxDiff/2 {
			t.reproduced, reproduced = true, append(reproduced, result)
		}
	}
	return reproduced, tried
}

// judgeBy judges an answer against other outputs than its case's.
func (a *against) judgeBy(outputs Edited, c *suite.Case, answer Answer) CaseResult {
	want := suite.Expected{Name: suite.Output, Value: outputs.Truth}
	gap := Gap(outputs.Truth.Data, outputs.Rough.Data)
	if want.OwnError = max(c.Expected[0].OwnError, OwnError(c.Config.DType, want.Value.Data, gap)); c.Config.IsHalf() {
		want = suite.InHalf(suite.Output, c.Config.DType, outputs.Truth, outputs.Rough.Data)
	}
	again := trial{Case: new(*c), answer: answer}
	again.Expected = []suite.Expected{want}
	again.overlookPadded()
	result, _ := a.judge(again.Case, again.answer)
	return result
}

func proofOf(reproduced []CaseResult, failing, tried, edits int) string {
	changes := "these changes"
	if edits == 1 {
		changes = "this change"
	}
	if len(reproduced) == 0 {
		return ""
	}
	// The first of each dtype is the plainest. Hard inputs have large outputs and large errors.
	first := map[string]float64{}
	for _, result := range slices.Backward(reproduced) {
		first[result.DType] = float64(result.MaxDiff)
	}
	cases := "all " + plural(failing, "failing case")
	if len(reproduced) < tried {
		cases = fmt.Sprintf("%d of the %d failing cases", len(reproduced), failing)
	} else if tried < failing {
		cases = fmt.Sprintf("the %d of the %d failing cases that were run again", tried, failing)
	}
	return fmt.Sprintf("The reference with %s matches you to rounding on %s: %s on the plainest.", changes, cases, byDType(first))
}

func edited(cause Cause, place Place) Finding {
	f := cause.Finding
	f.ID, f.Kind, f.Summary = cmp.Or(f.ID, ReferenceEdit), KindBug, "as if "+cause.What
	if f.Layer != "" {
		f.Summary += ", in " + f.Layer + " only"
	} else if len(f.Sites) > 0 && len(f.Sites) < 4 && f.Sites[0] != "forward" {
		f.Summary += " (" + strings.Join(f.Sites, ", ") + ")"
	}
	f.Explanation = "The reference gives your numbers when it is changed in that way."
	f.Fix, f.Source = "Compute this step as the reference does.", cmp.Or(f.Source, place.Source)
	if f.ID == "rope-pairing" {
		f.Fix += " If your loader reorders the rows of the queries and keys to make up for it, allow this finding."
	}
	return f
}

func (a *against) unexplained(ctx context.Context, wrong []*trial, left Cause, said *Explanation, place Place, followsEdits bool) Finding {
	t := wrong[max(0, slices.IndexFunc(wrong, func(t *trial) bool { return t.ID() == left.Case }))]
	f := unknown()
	f.Case, f.Size, f.Layer = t.ID(), t.result.MaxDiff, cmp.Or(left.Layer, place.Layer)
	f.Stage = cmp.Or(left.Stage, place.Stage, suite.Output)
	f.Source, f.ReferenceSource = cmp.Or(left.Source, place.Source), cmp.Or(left.ReferenceSource, place.ReferenceSource)
	f.Explanation = "No edit of the reference reproduces " + plural(len(wrong), "failing case") + ", so no name is guessed."
	if a.Against.Explainer == nil {
		f.Explanation = "Recorded cases cannot be edited, so no name is guessed. A review against the reference itself tries edits of it."
	}
	var clauses []string
	switch {
	case left.Source != arch.Origin{}:
		clauses, f.Fix = []string{"the two first differ at these lines"}, "Compare the two lines, and what they are given."
	case f.Stage != suite.Output:
		clauses, f.Fix = []string{cmp.Or(place.Summary, "the difference starts in "+f.Stage)}, "Compare the steps of "+f.Stage+" on the case "+f.Case+"."
	default:
		clauses = []string{"the output differs"}
		f.Fix = "Answer the case " + f.Case + " with other tensors too, under any names, and the review will name the first that differs."
	}
	if !said.Got.Absent() {
		want := suite.Expected{Value: said.Want, OwnError: 1e-8 * tolerance.Largest(said.Want.Data)}
		clauses = append(clauses, relations("your values there", said.Got, want, t.Module.Sizes)...)
	}
	if want := t.Expected[0]; !followsEdits {
		want.OwnError *= float64(t.result.Threshold) / want.Limit()
		clauses = append(clauses, relations("the outputs", t.answer.Tensors[suite.Output], want, t.Module.Sizes)...)
	}
	if only := a.onlyWith(wrong); only != "" {
		clauses = append(clauses, only)
	}
	f.Summary = strings.Join(clauses, "; ")

	half := a.halfLike(wrong)
	if left.ID == fault.ReducedPrecision.ID || half != "" && a.Module == nil && a.isNoise(t) {
		family := findingOf(fault.ReducedPrecision)
		f.ID, f.Kind, f.Explanation, f.Fix = family.ID, family.Kind, family.Explanation, family.Fix
		f.Summary = "the class is right in float64, and " + left.What + " at this line in " + t.Config.DType
		if left.What == "" {
			f.Summary, f.Fix = "the error is noise of the size of "+half+"'s rounding", "If that is meant, review it with the setting dtype="+half+"."
		}
	} else if a.takesWeights() && place.Layer == "" && a.ignoresWeights(ctx, t) {
		f.Summary += "; the block gives one answer to two sets of weights, so it loads its own, and those must be the reference's"
	}
	return f
}

// onlyWith says what the failing cases have in common, if the plainest passes.
func (a *against) onlyWith(wrong []*trial) string {
	var names []string
	for _, t := range wrong {
		names = append(names, t.Name)
	}
	if slices.Sort(names); a.trials[0].result.Status != Passed || len(slices.Compact(slices.Clone(names))) > 4 {
		return ""
	}
	return "only these cases show it: " + strings.Join(slices.Compact(names), ", ")
}

// halfLike returns the half precision whose rounding has the size of the error in the plainest float32 case.
func (a *against) halfLike(wrong []*trial) string {
	for _, t := range a.trials {
		if slices.Contains(wrong, t) && t.Config.DType == suite.Float32 {
			return HalfLike(float64(t.result.MaxDiff), t.Expected[0].OwnError)
		}
	}
	return ""
}

// isNoise reports whether every output is a half-precision number, which no fault in float32 brings about.
func (a *against) isNoise(t *trial) bool {
	output := t.answer.Tensors[suite.Output].Data
	short := 0
	for _, value := range output {
		if math.Float32bits(float32(value))&(1<<13-1) == 0 {
			short++
		}
	}
	return 2*short > len(output)
}

// unusable returns a finding for the first case that ended in an error, or in an output of another shape.
func (a *against) unusable() []Finding {
	for _, t := range a.failing() {
		if t.result.Message != "" {
			f := unknown()
			f.Stage, f.Case, f.Summary = suite.Output, t.ID(), "the block gives no usable answer: "+gist(t.result.Message)
			f.Explanation, f.Fix = "The reference answers this case.", "Make the block answer the case "+f.Case+", or skip it."
			if a.Module != nil {
				f.Source = cmp.Or(t.answer.Raised, a.Module.Sources["forward"])
			}
			return []Finding{f}
		}
	}
	return nil
}
