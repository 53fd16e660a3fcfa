package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Against is a reference module, in place of torch.nn's layers.
type Against struct {
	// Name is how the report speaks of it, and Built is the call that made it, if it is a class.
	Name, Built string
	// Explainer is nil where the module cannot be run. No edit is then tried.
	Explainer Explainer
	// Notes and Unrecorded come from the manifest of its cases.
	Notes      []string
	Unrecorded []suite.Unrecorded
}

// AgainstOf returns what the manifest of a fixture folder says of its reference.
func AgainstOf(m suite.Manifest) Against {
	return Against{Name: m.Source, Notes: m.Notes, Unrecorded: m.Skipped}
}

func isOfModule(cases []*suite.Case) bool { return len(cases) > 0 && cases[0].Module != nil }

// chosenOfModule returns the cases that the options leave. The other settings took effect when they were recorded.
func chosenOfModule(options ReviewOptions) ([]*suite.Case, error) {
	for _, key := range options.Settings.Keys() {
		if key != "dtype" && options.Against.Explainer == nil {
			return nil, fmt.Errorf("%w: %s is not for the cases of a reference module, once they are recorded", suite.ErrSettings, key)
		}
	}
	if options.OwnWeights && options.Module != nil {
		return nil, errClassHasOwnWeights
	}
	cases := slices.DeleteFunc(slices.Clone(options.Cases), func(c *suite.Case) bool {
		return !options.Settings.Match(c.Config) || options.Only != nil && !options.Only(c)
	})
	if len(cases) == 0 {
		return nil, errors.New("the pattern and the settings leave no case")
	}
	return cases, nil
}

// against is one review of the cases of a reference module.
type against struct {
	ReviewOptions
	impl   Implementation
	trials []*trial
	// unsent are the extreme cases, while an ordinary one fails.
	unsent []*suite.Case
	// placeOf, if not nil, says where wrong answers start, in place of their other tensors.
	placeOf func(wrong []*trial) (Place, error)
}

// trial is one case with its answer.
type trial struct {
	*suite.Case
	// answer has the expected values at padded positions.
	answer          Answer
	differsAtPadded bool
	result          CaseResult
	// inFloat32 is set for a float64 case that is right to float32's rounding only.
	inFloat32  bool
	reproduced bool
}

func reviewAgainst(ctx context.Context, impl Implementation, options ReviewOptions) (*Report, error) {
	cases, err := chosenOfModule(options)
	if err != nil {
		return nil, err
	}
	a := &against{ReviewOptions: options, impl: impl}
	isExtreme := func(c *suite.Case) bool { return c.HasTag(suite.Extreme) }
	ordinary := slices.DeleteFunc(slices.Clone(cases), isExtreme)
	a.unsent = slices.DeleteFunc(cases, func(c *suite.Case) bool { return !isExtreme(c) })
	if err := a.send(ctx, ordinary); err != nil {
		return nil, err
	}
	if len(a.failing()) == 0 || len(a.Allow) > 0 {
		if err := a.send(ctx, a.unsent); err != nil {
			return nil, err
		}
		a.unsent = nil
	}
	report := &Report{Reference: cmp.Or(a.Against.Built, a.Against.Name)}
	if graph, isGraph := impl.(Graph); isGraph {
		return a.reviewGraph(ctx, graph, report)
	}
	if report.Findings, report.Proof, err = a.explain(ctx); err != nil {
		return nil, err
	}
	return report, a.conclude(report)
}

func (a *against) send(ctx context.Context, cases []*suite.Case) error {
	if len(cases) == 0 {
		return nil
	}
	asking := ask
	if a.Exported == nil && len(a.trials) > 0 {
		asking = askPastLimits
	}
	answers, err := asking(ctx, a.impl, asSent(cases, a.OwnWeights))
	for i, answer := range answers {
		t := &trial{Case: cases[i], answer: answer}
		passedInFloat32 := func(other *trial) bool { return other.Name == t.Name && other.answer.Err == nil }
		if answer.Err != nil && t.HasTag(suite.Extreme) {
			t.answer = Answer{Skip: "past the block's limits: " + gist(answer.Err.Error())}
		} else if answer.Err != nil && slices.ContainsFunc(a.trials, passedInFloat32) {
			t.answer = Answer{Skip: "the block runs in float32 only"}
		}
		t.overlookPadded()
		t.result, t.inFloat32 = a.judge(t.Case, t.answer)
		a.trials = append(a.trials, t)
	}
	return err
}

// overlookPadded puts the expected values at the answer's padded positions, where correct code disagrees.
func (t *trial) overlookPadded() {
	got, want := t.answer.Tensors[suite.Output], t.Expected[0]
	if t.Module.Padded == nil || !got.Shape.Equal(want.Value.Shape) || len(got.Data) != len(want.Value.Data) {
		return
	}
	got.Data = slices.Clone(got.Data)
	width := len(got.Data) / len(t.Module.Padded)
	for token, padded := range t.Module.Padded {
		if theirs, ours := got.Data[token*width:][:width], want.Value.Data[token*width:][:width]; padded {
			t.differsAtPadded = t.differsAtPadded || Gap(theirs, ours) > want.Limit()*max(1, tolerance.Of(t.Config.DType).FinerThan(suite.Float32))
			copy(theirs, ours)
		}
	}
	t.answer.Tensors = maps.Clone(t.answer.Tensors)
	t.answer.Tensors[suite.Output] = got
}

// judge is Compare, but that float64 may have float32 inside: transformers has, and so has many a table. A class is run
// with its casts lifted, so it has less excuse than a program.
func (a *against) judge(c *suite.Case, answer Answer) (result CaseResult, inFloat32 bool) {
	if result = Compare(c, answer); result.Status != Failed || c.Config.DType != suite.Float64 {
		return result, false
	}
	rough := *c
	rough.Expected = slices.Clone(c.Expected)
	if rough.Expected[0].OwnError *= tolerance.Of(suite.Float64).FinerThan(suite.Float32); a.Module != nil {
		rough.Expected[0].OwnError *= faintFrom / tolerance.Margin
	}
	result = Compare(&rough, answer)
	return result, result.Status == Passed
}

// An answer that passes with more than faintFrom times float32's own error fails if an edit reproduces it.
const faintFrom = 2.0

func (a *against) failing() []*trial {
	return slices.DeleteFunc(slices.Clone(a.trials), func(t *trial) bool { return t.result.Status != Failed })
}

// conclude applies what is allowed, and fills in the rest of the report.
func (a *against) conclude(report *Report) error {
	var judged []*trial
	report.Design, report.Notes = &Design{Name: cmp.Or(a.Against.Name, "the reference")}, a.Against.Notes
	a.addModule(report)
	for _, id := range a.Allow {
		if !slices.ContainsFunc(report.Findings, func(f Finding) bool { return f.ID == id }) {
			return fmt.Errorf("%s is allowed, but the block does not have it (%s); take it off the list", id, found(report.Findings))
		}
	}
	isReproduced := !slices.ContainsFunc(a.failing(), func(t *trial) bool { return !t.reproduced })
	for i, f := range report.Findings {
		report.Findings[i].Allowed = isReproduced && (slices.Contains(a.Allow, f.ID) || f.ID == WeightUnmatched && len(a.Allow) > 0)
	}
	isAllowed := !slices.ContainsFunc(report.Findings, func(f Finding) bool { return !f.Allowed })
	for _, t := range a.trials {
		if t.result.Status == Failed && t.reproduced && isAllowed {
			t.result.Status, t.result.Stages, t.result.Divergence = Passed, nil, nil
			t.result.Message = "compared with the reference with the allowed changes"
		}
		if report.Cases = append(report.Cases, t.result); t.result.Status != Skipped {
			judged = append(judged, t)
		}
	}
	report.Skips, report.Scope = skipsOf(report.Cases), a.scope(judged)
	if report.Tally(); report.Verdict == VerdictError {
		return fmt.Errorf("the block skipped every case, so nothing was checked (the commonest reason: %s)", report.Skips[0].Reason)
	}
	if !isAllowed {
		report.Verdict = VerdictFail
	}
	if report.Verdict == VerdictPass && a.Only == nil && report.Scope.MaxLength == 1 {
		return fmt.Errorf("too little was checked for a pass: the block answered no case with more than one token, "+
			"and most faults cannot show without that. It answered %s", report.Scope)
	}
	if slices.ContainsFunc(judged, func(t *trial) bool { return t.differsAtPadded && t.result.Status == Passed }) {
		report.Notes = append(report.Notes, "The outputs differ at padded positions. Correct code disagrees there, so they are not judged.")
	}
	if slices.ContainsFunc(judged, func(t *trial) bool { return t.inFloat32 }) && report.Verdict == VerdictPass {
		report.Notes = append(report.Notes, "The float64 cases agree to float32's rounding only, so some part is computed in float32.")
	}
	return nil
}

func (a *against) addModule(report *Report) {
	m := a.Module
	if m == nil {
		return
	}
	report.Built, report.WeightMap, report.Notes = m.Built, m.WeightMap, slices.Concat(report.Notes, m.Notes)
	if m.Design != nil {
		report.Design.Adapted = m.Design.Adapted
	}
	for _, f := range m.Unmatched {
		if len(a.failing()) == 0 {
			report.Notes = append(report.Notes, "The outputs do not depend on it, but "+f.Summary+".")
			continue
		}
		f.ID, f.Kind, f.Size = WeightUnmatched, KindBug, noNumber
		f.Explanation = "A checkpoint of the reference cannot be loaded whole, and the two compute something else without it."
		f.Fix = "Give each side the same weights, or build the class so that it has them."
		// It comes before what nothing explains, which it is likely to be the cause of.
		at := slices.IndexFunc(report.Findings, func(f Finding) bool { return f.ID == Unexplained })
		report.Findings = slices.Insert(report.Findings, (at+len(report.Findings)+1)%(len(report.Findings)+1), f)
	}
	for _, seen := range m.Findings {
		f := findingOf(fault.Lookup(seen.ID))
		f.Stage, f.Summary, f.Size, f.Source = seen.Stage, seen.Summary, seen.Size, seen.Source
		report.Findings = append(report.Findings, f)
	}
}

// kindsOfScene are untried if the block was offered one and judged on none.
var kindsOfScene = []kind{
	{"padding", named("right-padding")}, {"padding on the left", named("left-padding")}, {"attention that is not causal", named("plain")},
	{"a causal mask", named("causal")}, {"bool masks", named("bool-mask")}, {"float masks", named("float-mask")},
	{"padding of the memory", named("memory-padding")}, {"token types", named("token-types")}, {"positions with gaps", named("spaced")},
	{"large activations", named("large-values")}, {"extreme scores", named("large-scores")}, {"your own inputs", named("own-inputs")},
}

func (a *against) scope(judged []*trial) *Scope {
	s, offered := &Scope{}, slices.Clone(a.unsent)
	var cases []*suite.Case
	for _, t := range a.trials {
		offered = append(offered, t.Case)
	}
	for _, unrecorded := range a.Against.Unrecorded {
		offered = append(offered, &suite.Case{Name: unrecorded.Name})
	}
	for _, t := range judged {
		// A program that ignores chunks gives the very bits of its full pass.
		if t.Config.Chunks != nil && slices.ContainsFunc(judged, func(other *trial) bool {
			return other != t && slices.Equal(other.answer.Tensors[suite.Output].Data, t.answer.Tensors[suite.Output].Data)
		}) {
			continue
		}
		size := t.Module.Sizes
		s.MaxLength, s.MaxBatch, s.MaxDModel = max(s.MaxLength, size.Length), max(s.MaxBatch, size.Batch), max(s.MaxDModel, size.DModel)
		s.MaxHeads, s.MaxHeadWidth = max(s.MaxHeads, size.Heads), max(s.MaxHeadWidth, size.HeadWidth)
		s.MaxFeedForward, cases = max(s.MaxFeedForward, size.FeedForward), append(cases, t.Case)
	}
	s.DTypes, s.Modes = among(dtypes, cases, true), among(modes, cases, true)
	if a.Module != nil {
		s.Modes = append(s.Modes, a.Module.Modes...)
	}
	s.Untried = slices.DeleteFunc(among(modes, cases, false), func(mode string) bool { return slices.Contains(s.Modes, mode) })
	s.Untried = append(s.Untried, declined(kindsOfScene, cases, offered)...)
	if len(a.unsent) > 0 {
		s.Untried = append(s.Untried, unstretched)
	}
	return s
}
