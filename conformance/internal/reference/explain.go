package reference

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// explain names the causes of the failing cases, and of those that pass faintly.
func (a *against) explain(ctx context.Context) error {
	wrong := a.chosen(isWrong)
	for _, t := range wrong {
		if !slices.ContainsFunc(t.Result.Stages, isWrongOutput) {
			t.wrongGradient = firstWrong(t.Result)
		}
	}
	if a.explainGradients(ctx, wrong) {
		return nil
	}
	isFaint := len(wrong) == 0
	if isFaint {
		if a.failsByItsSteps(ctx) {
			return nil
		}
		wrong = a.chosen(a.isFaint)
	}
	if len(wrong) == 0 {
		return nil
	}
	// The first that stands well clear of rounding is the plainest to trace.
	slices.SortStableFunc(wrong, func(a, b *trial) int { return cmp.Compare(min(b.loudness(), 1e3), min(a.loudness(), 1e3)) })
	var place steps.Place
	followed := a.followShown(ctx, wrong)
	switch {
	case a.Against.Explainer == nil:
		place = a.locate(ctx, wrong)
	case followed != nil && !isFaint && followed.isConclusive():
		followed.acceptRounding(wrong)
		return ctx.Err()
	case followed != nil:
		followed.show()
		place = followed.place()
	}
	place.Source = a.sourceOf(place.Tensor)
	said := a.propose(ctx, wrong, place)
	if len(said.Edited) == 0 && !isFaint && followed == nil && a.explainOverNoise(ctx, wrong) {
		return ctx.Err()
	}
	if len(said.Edited) == 0 && place.Stage == "" && !isFaint && a.takesWeights() {
		if place = a.findLayer(ctx, wrong[0], said.Layers); place.Layer != "" {
			said = a.propose(ctx, wrong, place)
		}
	}

	proved, tried := a.prove(wrong, said.Edited)
	if isFaint && (len(proved) == 0 || len(proved) < tried) {
		return ctx.Err()
	}
	left := Cause{}
	for _, cause := range said.Causes {
		switch {
		case cause.ID == judge.Unexplained || cause.ID == fault.ReducedPrecision.ID && cause.Sites == nil:
			left = cause
		case len(proved) > 0:
			f := a.edited(cause, place, wrong)
			a.report(f)
			for _, t := range wrong {
				t.Causes = append(t.Causes, f.ID)
			}
		}
	}
	for t, match := range proved {
		t.Result.Status, t.Reproduced, t.MatchedTo, t.MatchedWithin = judge.Failed, true, float64(match.MaxDiff), float64(match.Threshold)
	}
	if isFaint {
		for _, t := range wrong {
			t.Reproduced = true // the others pass as they are
		}
	}
	wrong = slices.DeleteFunc(wrong, func(t *trial) bool { _, ran := said.Edited[t.ID()]; return t.Reproduced || len(proved) > 0 && !ran })
	if len(wrong) > 0 && !a.explainGradients(ctx, wrong) {
		a.report(a.unexplained(ctx, wrong, left, said, place, len(proved) > 0))
	}
	a.account.Notes = append(a.account.Notes, said.Notes...)
	return ctx.Err()
}

// failsByItsSteps follows one answer of a block whose outputs all pass, for a fault that is too faint for those.
func (a *against) failsByItsSteps(ctx context.Context) bool {
	right := followable(a.chosen(isRight))
	if len(right) == 0 || slices.ContainsFunc(a.Counted, (*ledger.Entry).Fails) {
		return false
	}
	if f := a.followShown(ctx, right[:1]); f != nil {
		f.reportFaint(right[0])
	}
	return right[0].Fails()
}

func firstWrong(result judge.CaseResult) string {
	if result.Divergence == nil {
		return ""
	}
	return result.Divergence.Stage
}

// explainGradients reports a wrong backward pass, if that is all that is wrong with some trials.
func (a *against) explainGradients(ctx context.Context, wrong []*trial) bool {
	if len(wrong) == 0 || slices.ContainsFunc(wrong, func(t *trial) bool { return t.wrongGradient == "" }) {
		return false
	}
	t, f := wrong[0], judge.Unknown()
	f.Stage, f.Case, f.Size = strings.TrimPrefix(t.wrongGradient, "grad."), t.ID(), t.Result.MaxDiff
	f.Summary = "the output is right, and the backward pass is not: " + t.wrongGradient + " is the first wrong gradient, from the last weight back"
	f.Explanation, f.Fix = "The reference's gradients are those of its own backward pass.", "Check the backward step that computes it, and any detach before that."
	if a.Module != nil && a.Against.Explainer != nil {
		var err error
		f.Source, err = a.Against.Explainer.Backward(ctx, t.Case)
		a.Trouble = cmp.Or(a.Trouble, err)
	}
	a.report(f)
	return true
}

// propose asks the explainer, if there is one. Wrong answers stay wrong if it breaks down.
func (a *against) propose(ctx context.Context, wrong []*trial, place steps.Place) *Explanation {
	if a.Against.Explainer == nil {
		return &Explanation{}
	}
	a.Progress("trying edits of the reference")
	said, err := a.Against.Explainer.Explain(ctx, a.question(wrong, place.Suspects))
	if err != nil {
		a.Trouble = cmp.Or(a.Trouble, err)
		return &Explanation{}
	}
	return said
}

// locate reads the tensors of the first wrong answer that has any which a recorded reference has too.
func (a *against) locate(ctx context.Context, wrong []*trial) steps.Place {
	if _, isGraph := a.Block.(Graph); isGraph {
		wrong = []*trial{plainest(wrong)}
	}
	for _, t := range wrong {
		// A faint fault must show in a step before it does in the output.
		margin := min(tolerance.Margin, max(4, t.loudness()/10))
		if place, found := steps.InTensors(t.Module.Steps, a.shownIn(ctx, t), margin); found {
			return place
		}
	}
	return steps.Place{}
}

// loudness returns the answer's largest difference over the reference's own, in float32 or its half precision.
func (t *trial) loudness() float64 {
	want, stage := t.focus()
	ownError := want.OwnError * max(1, tolerance.Of(t.Config.DType).FinerThan(suite.Float32))
	if ratio := float64(stage.MaxDiff) / ownError; !isNotFinite(ratio) {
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
	if t.Config.Gradients {
		return false // the same case with no gradients says as much
	} else if t.inFloat32 && isRight(t) {
		count := 0
		for _, weight := range t.Weights {
			count += weight.Shape.Len()
		}
		return count <= quickToSearch && !a.OwnWeights || a.Module != nil || t.loudness() > faintFrom
	}
	return t.Result.Status == judge.Passed && t.Config.DType == suite.Float32 && t.loudness() > 4*faintFrom
}

func (t *trial) outcome() Outcome {
	want, stage := t.focus()
	got, threshold := t.Answer.Tensors[want.Name], float64(stage.Threshold)
	// An answer that is far larger than the reference's has that much more rounding. The proof has its own threshold.
	if times := tolerance.Largest(got.Data) / tolerance.Largest(want.Value.Data); times > 2 && !isNotFinite(times) {
		threshold *= times
	}
	return Outcome{t.Case, want, got, threshold}
}

func (a *against) question(wrong []*trial, suspects []string) Question {
	q := Question{Wrong: list.Map(wrong, (*trial).outcome), Suspects: suspects}
	for _, t := range a.chosen(isRight) {
		// Weights that were rearranged as they were loaded can make up for an edit.
		if !slices.Contains(wrong, t) && !t.HasTag(suite.Extreme) && t.Config.DType != suite.Float64 && !t.Module.Has(suite.AsLoaded) {
			q.Right = append(q.Right, t.outcome())
		}
	}
	return q
}

// prove judges each wrong answer against the edited reference, by that one's own rounding.
func (a *against) prove(wrong []*trial, edited map[string]Edited) (proved map[*trial]judge.CaseResult, tried int) {
	proved = map[*trial]judge.CaseResult{}
	for _, t := range wrong {
		outputs, ran := edited[t.ID()]
		if !ran || len(outputs.Truth) < len(t.Expected) {
			continue
		}
		tried++
		// An edit must do more than bring a faint error just within the threshold.
		result := a.judgeBy(outputs, t.Case, t.Answer)
		if result.Status == judge.Passed && result.MaxDiff/result.Threshold < t.Result.MaxDiff/t.Result.Threshold/2 {
			proved[t] = result
		} else if result.Stages != nil && !slices.ContainsFunc(result.Stages, isWrongOutput) {
			t.wrongGradient = firstWrong(result)
		}
	}
	return proved, tried
}

// judgeBy judges an answer against other results than its case's, as far as there are any.
func (a *against) judgeBy(results Edited, c *suite.Case, answer judge.Answer) judge.CaseResult {
	again := *c
	again.Expected = nil
	for _, want := range c.Expected {
		truth, rough := results.Truth[want.Name], results.Rough[want.Name]
		if !truth.Shape.Equal(want.Value.Shape) || len(rough.Data) != len(want.Value.Data) {
			continue
		}
		ownError := max(want.OwnError, tolerance.OwnError(c.Config.DType, truth.Data, tolerance.Gap(truth.Data, rough.Data)))
		if want = (suite.Expected{Name: want.Name, Value: truth, OwnError: ownError}); c.Config.IsHalf() {
			want = suite.InHalf(want.Name, c.Config.DType, truth, rough.Data)
		}
		again.Expected = append(again.Expected, want)
	}
	return a.judged(&ledger.Entry{Case: &again, Answer: answer}).Result
}

func (a *against) edited(cause Cause, place steps.Place, wrong []*trial) judge.Finding {
	f := cause.Finding
	f.ID, f.Kind, f.Summary = cmp.Or(f.ID, judge.ReferenceEdit), judge.KindBug, "as if "+cause.What
	if f.Layer != "" {
		f.Summary += ", in " + f.Layer + " only"
	} else if len(f.Sites) > 0 && len(f.Sites) < 4 && f.Sites[0] != "forward" {
		f.Summary += " (" + strings.Join(f.Sites, ", ") + ")"
	}
	f.Explanation = "The reference gives your numbers when it is changed in that way."
	f.Fix, f.Source = "Compute this step as the reference does.", cmp.Or(f.Source, place.Source)
	f.Setting = a.causalSetting(wrong)
	if f.ID == "rope-pairing" {
		f.Fix += " If your loader reorders the rows of the queries and keys to make up for it, allow this finding."
	}
	return f
}

// causalSetting returns the setting for a block that is right only where the reference is given a causal mask.
func (a *against) causalSetting(wrong []*trial) string {
	isCausal := func(t *trial) bool { return !t.Module.Has(suite.NotCausal) }
	if len(wrong) > 0 && !slices.ContainsFunc(wrong, isCausal) && slices.ContainsFunc(a.chosen(isRight), isCausal) && !isRight(a.trials[0]) {
		return "causal=true"
	}
	return ""
}

// Explainer can run a reference module again, with edits. It proposes, and the review judges.
type Explainer interface {
	Explain(ctx context.Context, q Question) (*Explanation, error)
	// Scaled runs the reference on a case with some of its weights multiplied by a factor.
	Scaled(ctx context.Context, c *suite.Case, weights []string, factor float32) (Edited, error)
	// Backward returns the line at which a class's backward pass goes wrong on a case, if it can tell.
	Backward(ctx context.Context, c *suite.Case) (arch.Origin, error)
	// Loudness changes each field that the reference reads, and plants each fault that it could have. By the field's
	// name or the fault's id, it returns how far that moves a judged case, over its threshold. It may stop above 1.
	Loudness(ctx context.Context, judged []Outcome) (map[string]float64, error)
	// Follow measures each step that a port shows on the port's own inputs, by the name of the case. It may leave out
	// any case but the first. margins says by how many times an error may exceed the reference's own, by precision.
	Follow(ctx context.Context, shown []Shown, margins map[string]float64) (map[string][]Followed, error)
}

// Shown is what a port computed in one case, under any names.
type Shown struct {
	Case    *suite.Case
	Tensors tensorfile.Tensors
}

// shownOf returns an answer's tensors as they are handed on.
func shownOf(c *suite.Case, tensors map[string]tensor.Tensor[float64]) Shown {
	shown := Shown{c, tensorfile.Tensors{}}
	for name, t := range tensors {
		shown.Tensors[name] = tensorfile.From(t)
	}
	return shown
}

// Followed is one step that a port showed.
type Followed struct {
	judge.Step
	// Kind is the same for this step in every layer. Part is "products", "attention" or "the rest".
	Kind string `json:"kind"`
	Part string `json:"part"`
	// Layers counts those that lie between the port's last tensor and this one.
	Layers int `json:"layers"`
	// Strays are the port's tensors that resemble a step in between, and match none.
	Strays []string `json:"strays"`
	// Left is the error once the Causes are made. Own has the reference's in each precision, as far as one holds.
	Left            float64            `json:"left"`
	Own             map[string]float64 `json:"own"`
	Causes          []Cause            `json:"causes"`
	ReferenceSource arch.Origin        `json:"reference_source"`
}

// Question asks why some answers differ from the reference's.
type Question struct {
	// Wrong has the clearest first. An edit should leave the Right ones as they are.
	Wrong, Right []Outcome
	// Suspects are the modules that the answer's other tensors leave in doubt. It is nil if they say nothing.
	Suspects []string
	// IsOfTies asks only for the Ties.
	IsOfTies bool
}

// Outcome is one of an answer's outputs, and how far it may be from the reference's.
type Outcome struct {
	Case      *suite.Case
	Want      suite.Expected
	Output    tensor.Tensor[float64]
	Threshold float64
}

// Explanation is what an Explainer proposes.
type Explanation struct {
	Causes []Cause
	// Ties are the IDs of the wrong cases that the reference meets if a router's tie falls the other way.
	Ties []string
	// Layers are the paths of the reference's layers, in order.
	Layers []string
	// Edited holds the outputs of the reference with every edit, by the ID of a wrong case.
	Edited map[string]Edited
	// Notes say why less was tried than usual.
	Notes []string
	// Got and Want are the first values inside the two modules that differ, if they can be laid side by side.
	Got, Want tensor.Tensor[float64]
}

// Edited holds a case's results by name, in float64, and in float32 or the case's half precision.
type Edited struct {
	Truth, Rough map[string]tensor.Tensor[float64]
}

// Cause is one edit or, with the ID Unexplained, the place where what is left begins. With the ID of
// reduced precision, it is the step at which a class loses that.
type Cause struct {
	judge.Finding
	// What follows "as if". The ID is empty unless the catalogue has a name for it.
	What string `json:"what"`
	// Tensor is the port's first that has the edited values, for the cause of a step.
	Tensor string `json:"tensor"`
	// IsWhole is set if the cause of a step was made in the whole reference.
	IsWhole bool `json:"is_whole"`
}
