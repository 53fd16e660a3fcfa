// Package reference is the engine that reviews a block against the recorded cases of any PyTorch module. It names a
// fault by the edit of that module which gives the block's answers.
package reference

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Against is a reference module, in place of torch.nn's layers.
type Against struct {
	// Manifest is that of its cases.
	Manifest suite.Manifest
	// Built is the call that made it, if it is a class.
	Built string
	// Explainer is nil where the module cannot be run. No edit is then tried.
	Explainer Explainer
}

// against is one review of the cases of a reference module.
type against struct {
	*ledger.Ledger
	Against Against
	planned []*suite.Case
	trials  []*trial
	account ledger.Account
}

// trial is an entry whose answer has the expected values at padded positions.
type trial struct {
	*ledger.Entry
	differsAtPadded, notFiniteAtPadded bool
	// inFloat32 is set for a float64 case that is right to float32's rounding only.
	inFloat32 bool
	// wrongGradient names the first that is wrong, if the outputs are right or an edit reproduces them.
	wrongGradient string
	// isNamed is set once a check has said why it fails, so that no edit is sought for it.
	isNamed bool
}

// New takes the cases that a request leaves. Its other settings took effect when they were recorded.
func New(request ledger.Request, reference Against) (ledger.Engine, error) {
	for _, key := range request.Settings.Keys() {
		if key != "dtype" && reference.Explainer == nil {
			return nil, fmt.Errorf("%w: %s is not for the cases of a reference module, once they are recorded", suite.ErrSettings, key)
		}
	}
	cases := list.Drop(request.Cases, func(c *suite.Case) bool {
		return !request.Settings.Match(c.Config) || request.Only != nil && !request.Only(c)
	})
	if len(cases) == 0 {
		return nil, errors.New("the pattern and the settings leave no case")
	}
	return &against{Against: reference, planned: cases}, nil
}

// Plan implements ledger.Engine.
func (a *against) Plan() []*suite.Case { return a.planned }

// Examine implements ledger.Engine. Extreme cases are slow, so they are sent only to a block that may yet pass.
func (a *against) Examine(ctx context.Context, book *ledger.Ledger) (ledger.Account, error) {
	a.Ledger = book
	a.describe()
	isExtreme := func(c *suite.Case) bool { return c.HasTag(suite.Extreme) }
	extremes := list.Keep(a.planned, isExtreme)
	err := a.send(ctx, list.Drop(a.planned, isExtreme))
	if err == nil && (!slices.ContainsFunc(a.Counted, (*ledger.Entry).Fails) || len(a.Allow) > 0 || a.statesPrecision()) {
		err, extremes = a.send(ctx, extremes), nil
	}
	if err != nil {
		return a.account, err
	}
	for _, c := range extremes {
		e := &ledger.Entry{Case: c}
		e.Skip(judge.Unsent, "real sizes follow once the causes are fixed")
		a.count(e)
	}
	if trace, isTrace := a.Block.(Trace); isTrace {
		err = a.explainTrace(ctx, trace)
		return a.account, err
	}
	if file, isConverted := a.Block.(Converted); isConverted {
		err = a.explainConverted(ctx, file)
		return a.account, err
	}
	a.check()
	checked := len(a.account.Findings)
	if graph, isGraph := a.Block.(Graph); isGraph {
		err = a.explainGraph(ctx, graph)
	} else {
		err = a.explain(ctx)
	}
	// An edit may well be why a check fails, so it comes first.
	a.account.Findings = slices.Concat(a.account.Findings[checked:], a.account.Findings[:checked])
	a.noteRounding()
	if err == nil {
		a.findUnseen(ctx)
	}
	return a.account, err
}

// findUnseen lists what no judged case would have shown, for a block that may pass.
func (a *against) findUnseen(ctx context.Context) {
	var judged []Outcome
	for _, t := range a.chosen(func(t *trial) bool { return t.Ending == judge.Judged }) {
		if t.Fails() && !a.Accepts(t.Entry) {
			return
		} else if len(t.Result.Stages) > 0 {
			judged = append(judged, t.outcome())
		}
	}
	if judged == nil || a.Against.Explainer == nil {
		return
	}
	loudness, err := a.Against.Explainer.Loudness(ctx, judged)
	if err != nil {
		a.note("What the cases could not show was not measured: " + judge.Gist(err.Error()))
	}
	for _, change := range slices.Sorted(maps.Keys(loudness)) {
		if loudness[change] <= 1 {
			a.account.Unseen = append(a.account.Unseen, change)
		}
	}
}

// describe fills in what is known before any case is sent.
func (a *against) describe() {
	m := a.Against.Manifest
	a.account = ledger.Account{
		Reference: cmp.Or(a.Against.Built, m.Source), Name: "The reference", Notes: slices.Clone(m.Notes),
		Design: &judge.Design{Name: cmp.Or(m.Source, "the reference")}, Expected: []string{"cache"},
	}
	if a.Module != nil && a.Module.Design != nil {
		a.account.Design.Adapted = a.Module.Design.Adapted
	}
	for _, c := range m.Skipped {
		if a.account.Expected = append(a.account.Expected, kinds(c.Traits)...); c.Fails {
			a.account.Excused = append(a.account.Excused, c.Name+" ("+c.Reason+")")
		}
	}
}

func kinds(traits []suite.Trait) []string {
	return list.Map(traits, func(trait suite.Trait) string { return string(trait) })
}

func (a *against) send(ctx context.Context, cases []*suite.Case) error {
	entries, err := a.Ask(ctx, cases)
	for i := 0; err == nil && i < len(entries); i++ {
		a.count(entries[i])
	}
	if err == nil {
		a.excuseTies(ctx)
	}
	return err
}

// excuseTies passes the few answers that the reference gives too, once a router's tie falls the other way.
func (a *against) excuseTies(ctx context.Context) {
	const mostByChance = 3
	wrong := a.chosen(isWrong)
	if len(wrong) == 0 || len(wrong) > mostByChance || len(wrong) == len(a.trials) || a.Against.Explainer == nil {
		return
	}
	said, err := a.Against.Explainer.Explain(ctx, Question{Wrong: list.Map(wrong, (*trial).outcome), IsOfTies: true})
	a.Trouble = cmp.Or(a.Trouble, err)
	for _, t := range wrong {
		if want, _ := t.focus(); err == nil && slices.Contains(said.Ties, t.ID()) && want.Name == suite.Output {
			t.Answer.Tensors = map[string]tensor.Tensor[float64]{suite.Output: want.Value}
			*t = *a.judged(t.Entry)
			t.Result.Message = "a router's tie fell the other way, and the reference agrees when it does"
		}
	}
}

func (a *against) count(e *ledger.Entry) {
	e.Kinds = kinds(e.Module.Traits)
	t := a.judged(e)
	if len(e.Module.Options) > 0 && t.Fails() && a.Module == nil && a.isAnswerToPlain(t) {
		// A program has no signature, so ignoring an optional argument is how it declines that.
		e.Skip(judge.Declined, "the block ignores "+strings.Join(e.Module.Options, " and "))
		t = a.judged(e)
	}
	for _, want := range t.Expected {
		if want.IsFurtherOutput() {
			a.account.Expected = append(a.account.Expected, want.Name)
			if slices.ContainsFunc(t.Result.Stages, func(s judge.StageResult) bool { return s.Name == want.Name }) {
				e.Kinds = append(e.Kinds, want.Name)
			}
		}
	}
	a.Counted, a.trials = append(a.Counted, e), append(a.trials, t)
}

// isAnswerToPlain reports whether a trial's answer is right for the same case without its optional arguments.
func (a *against) isAnswerToPlain(t *trial) bool {
	return slices.ContainsFunc(a.Cases, func(plain *suite.Case) bool {
		return plain.Name == t.Module.Repeats && plain.Config.DType == t.Config.DType && isRight(a.judged(&ledger.Entry{Case: plain, Answer: t.Answer}))
	})
}

// judged compares an entry's answer, where float64 may have float32 inside: transformers has, and so has many a table.
// A class is run with its casts lifted, so it has less excuse than a program.
func (a *against) judged(e *ledger.Entry) *trial {
	t := &trial{Entry: e}
	t.thin()
	t.overlookPadded()
	if t.Result = judge.Compare(t.Case, t.Answer); t.Fails() && t.Config.DType == suite.Float64 {
		rough := *t.Case
		rough.Expected = slices.Clone(t.Expected)
		for i := range rough.Expected {
			if rough.Expected[i].OwnError *= tolerance.Of(suite.Float64).FinerThan(suite.Float32); a.Module != nil {
				rough.Expected[i].OwnError *= faintFrom / tolerance.Margin
			}
		}
		t.Result = judge.Compare(&rough, t.Answer)
		t.inFloat32 = !t.Fails()
	}
	if t.notFiniteAtPadded && a.Module != nil && !t.HasTag(suite.NotFiniteAtPadding) {
		if t.Causes = []string{fault.PaddingNotFinite.ID}; !t.Fails() {
			t.Result.Status, t.Result.Message, t.Reproduced = judge.Failed, "the output holds NaN or infinity at padded positions", true
		}
		t.isNamed = t.Reproduced || math.IsNaN(float64(t.Result.MaxDiff))
	}
	return t
}

// An answer that passes with more than faintFrom times float32's own error fails if an edit reproduces it.
const faintFrom = 2.0

// thin keeps only the evenly spaced rows of a large vocabulary that an extreme case has of its logits.
func (t *trial) thin() {
	want, _ := t.Expect(suite.Output)
	got, kept := t.Answer.Tensors[suite.Output], want.Value.Shape
	if !t.HasTag(suite.Extreme) || len(kept) != 3 || len(got.Shape) != 3 || !got.Shape[:2].Equal(kept[:2]) || got.Shape[2] <= max(kept[2], 1<<14) {
		return
	}
	step, few := (got.Shape[2]+kept[2]-1)/kept[2], make([]float64, 0, kept.Len())
	for row := range slices.Chunk(got.Data, got.Shape[2]) {
		for i := 0; i < len(row); i += step {
			few = append(few, row[i])
		}
	}
	if len(few) == kept.Len() {
		t.Answer.Tensors[suite.Output] = tensor.Of(few, kept...)
	}
}

// overlookPadded puts the expected values at the padded positions of each output, where correct code disagrees.
func (t *trial) overlookPadded() {
	t.Answer.Tensors = maps.Clone(t.Answer.Tensors)
	for _, want := range t.Expected {
		got, shape := t.Answer.Tensors[want.Name], want.Value.Shape
		isByToken := !want.IsGradient() && len(shape) > 2 && shape[:2].Len() == len(t.Module.Padded)
		if !isByToken || !got.Shape.Equal(shape) || len(got.Data) != len(want.Value.Data) {
			continue
		}
		got.Data = slices.Clone(got.Data)
		width, noise := shape[2:].Len(), want.Limit()*max(1, tolerance.Of(t.Config.DType).FinerThan(suite.Float32))
		for token, padded := range t.Module.Padded {
			if theirs, ours := got.Data[token*width:][:width], want.Value.Data[token*width:][:width]; padded {
				t.differsAtPadded = t.differsAtPadded || tolerance.Gap(theirs, ours) > noise
				t.notFiniteAtPadded = t.notFiniteAtPadded || slices.ContainsFunc(theirs, isNotFinite)
				copy(theirs, ours)
			}
		}
		t.Answer.Tensors[want.Name] = got
	}
}

// focus returns the first output that is wrong or else the main one, as it was expected and as it was compared.
func (t *trial) focus() (suite.Expected, judge.StageResult) {
	stage := t.Result.Stages[max(0, slices.IndexFunc(t.Result.Stages, isWrongOutput))]
	want, _ := t.Expect(stage.Name)
	return want, stage
}

func isWrongOutput(s judge.StageResult) bool {
	return s.Status == judge.Failed && !suite.Expected{Name: s.Name}.IsGradient()
}

func isNotFinite(value float64) bool { return math.IsNaN(value) || math.IsInf(value, 0) }

// chosen returns the trials of which something holds.
func (a *against) chosen(holds func(*trial) bool) []*trial { return list.Keep(a.trials, holds) }

// isWrong reports whether a trial fails by its numbers, and no check has said why.
func isWrong(t *trial) bool { return t.Fails() && t.Result.Message == "" && !t.isNamed }

func isRight(t *trial) bool { return t.Result.Status == judge.Passed }

func (a *against) note(text string) { a.account.Notes = append(a.account.Notes, text) }

func (a *against) noteRounding() {
	if slices.ContainsFunc(a.trials, func(t *trial) bool { return t.differsAtPadded && isRight(t) }) {
		a.note("The outputs differ at padded positions. Correct code disagrees there, so they are not judged.")
	}
	if slices.ContainsFunc(a.trials, func(t *trial) bool { return t.inFloat32 }) && !slices.ContainsFunc(a.trials, isWrong) {
		a.note("The float64 cases agree to float32's rounding only, so some part is computed in float32.")
	}
}
