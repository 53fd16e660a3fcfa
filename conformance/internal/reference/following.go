package reference

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// following is the steps that a program, a trace or a graph showed, each judged on that one's own inputs.
type following struct {
	*against
	cases []*suite.Case // those that were followed
	steps map[string][]Followed
}

// A case of more tokens is not followed, and may have an error up to noisier times that of those which are.
const mostTokens, noisier = 700, 2

// followable returns the trials whose steps can be followed, each case in one dtype. The first has the most tokens of
// the plainest.
func followable(trials []*trial) []*trial {
	tokens := func(t *trial) int { return t.Module.Batch * t.Module.Length }
	trials = list.Keep(trials, func(t *trial) bool {
		return t.Config.Chunks == nil && t.Module.Repeats == "" && tokens(t) <= mostTokens
	})
	if rough := list.Drop(trials, func(t *trial) bool { return t.Config.DType == suite.Float64 }); len(rough) > 0 {
		trials = rough
	}
	isPlain := func(t *trial) bool { return !t.HasTag(suite.Extreme) && len(t.Module.Traits) <= 1 }
	if plain := list.Keep(trials, isPlain); len(plain) > 0 {
		first := slices.MaxFunc(plain, func(a, b *trial) int { return tokens(a) - tokens(b) })
		trials = append([]*trial{first}, list.Drop(trials, func(t *trial) bool { return t == first })...)
	}
	return trials
}

// followShown follows the trials in which a program or a graph shows more than its outputs. It returns nil for none.
func (a *against) followShown(ctx context.Context, trials []*trial) *following {
	const mostOfAGraph = 3 // each is run again
	if a.Module != nil || a.Against.Explainer == nil {
		return nil
	}
	trials = followable(trials)
	if _, isGraph := a.Block.(Graph); isGraph {
		trials = trials[:min(len(trials), mostOfAGraph)]
	}
	var shown []Shown
	for _, t := range trials {
		if tensors := a.shownIn(ctx, t); len(tensors) > len(t.Expected) {
			shown = append(shown, shownOf(t.Case, tensors))
		}
	}
	return a.tryFollowing(ctx, shown)
}

// shownIn returns all that the block computes in a trial. A graph is run again for that.
func (a *against) shownIn(ctx context.Context, t *trial) map[string]tensor.Tensor[float64] {
	graph, isGraph := a.Block.(Graph)
	if !isGraph {
		return t.Answer.Tensors
	}
	results, err := graph.Results(ctx, t.Case)
	if err != nil { // the verdict stands without a place, as when all the results do not fit in memory
		a.note("The nodes' results could not be looked at: " + judge.Gist(err.Error()))
	}
	return results
}

func (a *against) tryFollowing(ctx context.Context, shown []Shown) *following {
	if shown == nil {
		return nil
	}
	f, err := a.follow(ctx, shown)
	if err != nil {
		a.note("The steps were not followed: " + judge.Gist(err.Error()))
	}
	return f
}

// statesPrecision reports whether the block is a file that says how it is rounded, which is then no finding.
func (a *against) statesPrecision() bool {
	if graph, isGraph := a.Block.(Graph); isGraph {
		return slices.ContainsFunc(graph.Nodes(), isQuantised)
	}
	_, states := a.Block.(interface{ StatesPrecision() })
	return states
}

func (a *against) follow(ctx context.Context, shown []Shown) (f *following, err error) {
	f = &following{against: a}
	if f.steps, err = a.Against.Explainer.Follow(ctx, shown, tolerance.StepMargins); err != nil {
		return nil, err
	}
	for _, each := range shown {
		if steps, isFollowed := f.steps[each.Case.Name]; isFollowed {
			f.cases = append(f.cases, each.Case)
			settlePrecisions(steps)
		}
	}
	// A step that is wrong in one case is not merely rounded in another.
	for _, steps := range f.steps {
		for i, step := range steps {
			if isRounded(step) && f.has(func(o Followed) bool { return isUnexplained(o) && o.Kind == step.Kind && o.Stage == step.Stage }) {
				steps[i].Precision = tolerance.Wrong
			}
		}
	}
	return f, nil
}

// settlePrecisions says how each step is rounded, once its causes are made.
func settlePrecisions(steps []Followed) {
	floats, all := map[string]int{}, map[string]int{}
	for i, step := range steps {
		steps[i].Precision = tolerance.StepPrecision(step.Left, step.Own)
		if all[step.Kind]++; level(steps[i]) < slices.Index(tolerance.StepPrecisions, tolerance.BFloat16) {
			floats[step.Kind]++
		}
	}
	// No port leaves half of its layers unquantised.
	for i, step := range steps {
		if isInteger(step) && 2*floats[step.Kind] >= all[step.Kind] {
			steps[i].Precision = tolerance.Wrong
		}
	}
}

func level(step Followed) int {
	return slices.Index(append(slices.Clone(tolerance.StepPrecisions), tolerance.Wrong), step.Precision)
}

func isInteger(step Followed) bool {
	return step.Precision == tolerance.EightBits || step.Precision == tolerance.FourBits
}

func isUnexplained(step Followed) bool { return step.Precision == tolerance.Wrong }

func isRounded(step Followed) bool { return level(step) > 0 && !isUnexplained(step) }

// isCoarse reports whether a step has the noise of several layers, which would hide a fault.
func isCoarse(step Followed) bool { return isRounded(step) && step.Layers > 1 }

var errTooCoarse = errors.New("too little was checked for a pass: the result of some layer was not found among the runtime's tensors, and over several layers rounding hides a fault")

func isNamed(step Followed) bool { return len(step.Causes) > 0 && !isUnexplained(step) }

func (f *following) has(holds func(Followed) bool) bool {
	return slices.ContainsFunc(f.cases, func(c *suite.Case) bool { return slices.ContainsFunc(f.steps[c.Name], holds) })
}

func isFaulty(step Followed) bool { return isNamed(step) || isUnexplained(step) }

// isConclusive reports whether the steps say all that there is to say of wrong answers. In float32 alone, edits of the
// whole reference can say more, and prove a fault on every case.
func (f *following) isConclusive() bool {
	_, isGraph := f.Block.(Graph)
	switch {
	case f.statesPrecision():
		return true
	case f.cases[0].Config.DType != suite.Float32:
		return false
	case f.has(isRounded):
		return !isGraph
	}
	return f.has(isNamed) && !f.has(isUnexplained) && len(f.Allow) == 0
}

// place returns the first step that has more error than its case's dtype explains.
func (f *following) place() steps.Place {
	for _, c := range f.cases {
		step := list.First(f.steps[c.Name], func(step Followed) bool { return isFaulty(step) || isRounded(step) && !c.Config.IsHalf() })
		if step.Tensor != "" && len(f.steps[c.Name]) > 1 {
			return steps.Place{
				Stage: step.Stage, Layer: step.Layer, Tensor: step.Tensor, Suspects: step.Modules, ReferenceSource: step.ReferenceSource,
				Summary: "the difference starts in " + step.Stage + ": your tensor " + step.Tensor + " is the first that is wrong",
			}
		}
	}
	return steps.Place{}
}

// show puts the steps of one case in the report: the first that has a wrong one, or else the first.
func (f *following) show() {
	at := max(0, slices.IndexFunc(f.cases, func(c *suite.Case) bool { return slices.ContainsFunc(f.steps[c.Name], isFaulty) }))
	f.account.Steps = list.Map(f.steps[f.cases[at].Name], func(step Followed) judge.Step {
		if isFaulty(step) {
			step.Precision = tolerance.Wrong
		}
		return step.Step
	})
	var clauses []string
	for _, part := range []string{"products", "attention", "the rest"} {
		steps := list.Keep(f.steps[f.cases[0].Name], func(step Followed) bool { return step.Part == part && !isUnexplained(step) })
		if slices.SortFunc(steps, func(a, b Followed) int { return level(a) - level(b) }); len(steps) > 0 {
			clauses = append(clauses, part+" in "+steps[len(steps)/2].Precision)
		}
	}
	if f.has(isRounded) {
		f.account.Precision = strings.Join(clauses, ", ")
	}
	all := f.steps[f.cases[0].Name]
	for i, step := range all {
		if isLast := i == len(all)-1; f.statesPrecision() && (isLast || step.Layer != "" && step.Layer != all[i+1].Layer) {
			f.account.ErrorByLayer = append(f.account.ErrorByLayer, judge.LayerError{Layer: cmp.Or(step.Layer, suite.Output), Node: f.sourceOf(step.Tensor).Node, Error: step.Drift})
		}
	}
}

// reportFaint fails an answer whose output passes, if an edit reproduces one of its steps.
func (f *following) reportFaint(t *trial) {
	if f.show(); f.reportNamed() != nil {
		t.Result.Status, t.Result.Message = judge.Failed, "the output is within its threshold, and a step is not"
		t.Causes, t.Reproduced = f.causesOf(t.Name), true
	} else {
		f.account.Steps, f.account.Precision = list.Drop(f.account.Steps, func(step judge.Step) bool { return step.Precision == tolerance.Wrong }), ""
	}
}

// report gives the causes of some wrong trials. Unless rounding is a setting, it is one of them.
func (f *following) report(wrong []*trial) {
	f.show()
	named := f.reportNamed()
	f.reportUnexplained()
	if f.has(isRounded) && !f.statesPrecision() {
		f.reportRounding()
		named = append(named, fault.ReducedPrecision.ID)
	}
	noise, unfollowed := 0.0, 0
	for _, t := range wrong {
		if _, isFollowed := f.steps[t.Name]; isFollowed && !t.Module.Has(suite.SharpScores) {
			noise = max(noise, t.relativeError())
		}
	}
	var loudest *trial
	for _, t := range wrong {
		steps, isFollowed := f.steps[t.Name]
		t.Causes, t.Reproduced = named, !slices.ContainsFunc(steps, isUnexplained) && t.Config.DType == suite.Float32
		if !isFollowed || !t.Reproduced {
			unfollowed++
			t.Reproduced = !f.has(isUnexplained) && t.relativeError() <= noisier*noise
		}
		if !t.Reproduced && !f.has(isFaulty) && (loudest == nil || t.relativeError() > loudest.relativeError()) {
			loudest = t
		}
	}
	if loudest != nil {
		finding := judge.Unknown()
		finding.Stage, finding.Case = suite.Output, loudest.ID()
		finding.Summary = fmt.Sprintf("the error is %s in the case %s, and at most %s where every step is right", percent(loudest.relativeError()), loudest.Name, percent(noise))
		finding.Explanation, finding.Fix = "That is more than the rounding that the other cases show.", "Compare how that case is computed, with less rounding."
		f.against.report(finding)
	}
	if unfollowed > 0 && f.has(isRounded) {
		f.account.Untried = append(f.account.Untried, fmt.Sprintf("the steps of %s, which are held to %d times the others' error", judge.Plural(unfollowed, "case"), noisier))
	}
}

// acceptRounding is report, and passes the trials that a file's own precision accounts for.
func (f *following) acceptRounding(wrong []*trial) {
	if f.report(wrong); f.statesPrecision() && f.has(isCoarse) {
		f.Trouble = errTooCoarse
	}
	for _, t := range wrong {
		if t.Reproduced && t.Causes == nil {
			t.Result.Status, t.Result.Stages, t.Result.Divergence = judge.Passed, nil, nil
			t.Result.Message = "judged by its steps, each at its own precision"
		}
	}
}

func (f *following) causesOf(name string) (ids []string) {
	for _, step := range list.Keep(f.steps[name], isNamed) {
		ids = append(ids, list.Map(step.Causes, func(c Cause) string { return cmp.Or(c.ID, judge.ReferenceEdit) })...)
	}
	return ids
}

// reportNamed gives one finding for each edit, at the first step that has it, and returns their ids.
func (f *following) reportNamed() (ids []string) {
	var seen []string
	for _, c := range f.cases {
		named := list.Keep(f.steps[c.Name], isNamed)
		for _, step := range named {
			for _, cause := range step.Causes {
				// Cases differ in what they show of one fault, so a later one adds only other faults.
				key := cmp.Or(cause.ID, cause.Kind)
				if slices.Contains(seen, key+" "+cause.Kind) || c != f.cases[0] && slices.Contains(ids, key) {
					continue
				}
				seen = append(seen, key+" "+cause.Kind)
				alike := list.Keep(named, func(s Followed) bool {
					return slices.ContainsFunc(s.Causes, func(o Cause) bool { return o.Kind == cause.Kind })
				})
				cause.Case, cause.Size, cause.Sites, cause.Layer = c.ID(), judge.NoNumber, nil, onlyLayer(alike, f.steps[c.Name])
				isShared := step.Layer != "" && steps.LayerOf(cause.Stage) == "" // as RoPE's tables are
				if cause.IsWhole || isShared && step.Part != "attention" && cause.ID == "" {
					cause.Layer = ""
				} else if isShared {
					cause.Stage = step.Stage
				}
				finding := f.edited(cause, steps.Place{Source: f.sourceOf(cmp.Or(cause.Tensor, step.Tensor))}, nil)
				finding.Explanation = "Given your own inputs to that step, the reference gives your " + step.Tensor + " when it is changed in that way."
				f.against.report(finding)
				ids = append(ids, finding.ID)
			}
		}
	}
	return ids
}

// onlyLayer returns the one layer that some steps are in, if there are others.
func onlyLayer(some, all []Followed) string {
	isOther := func(step Followed) bool { return step.Layer != some[0].Layer }
	if slices.ContainsFunc(some, isOther) || !slices.ContainsFunc(all, func(step Followed) bool { return step.Layer != "" && isOther(step) }) {
		return ""
	}
	return some[0].Layer
}

// reportUnexplained gives one finding for each kind of step that is wrong in the first case to have any.
func (f *following) reportUnexplained() {
	for _, c := range f.cases {
		wrong := list.Keep(f.steps[c.Name], isUnexplained)
		for _, alike := range list.Groups(wrong, func(step Followed) string { return step.Kind }) {
			step, finding := alike[0], judge.Unknown()
			finding.Stage, finding.Case, finding.Layer = step.Stage, c.ID(), onlyLayer(alike, f.steps[c.Name])
			finding.Source, finding.ReferenceSource = f.sourceOf(step.Tensor), step.ReferenceSource
			finding.Summary = fmt.Sprintf("given your own inputs to this step, your %s is off by %s, in %s", step.Tensor, percent(float64(step.Error)), judge.Plural(len(alike), "place"))
			finding.Explanation, finding.Fix = "That is more than rounding, and no edit of the step reproduces it, so no name is guessed.", "Compare how "+step.Tensor+" is computed, and its weights."
			if len(step.Strays) > 0 {
				strays := strings.Join(step.Strays, ", ")
				finding.Summary = fmt.Sprintf("your %s is off by %s, and on the way to it %s matched no step", step.Tensor, percent(float64(step.Error)), strays)
				finding.Source, finding.Fix = cmp.Or(f.sourceOf(step.Strays[0]), finding.Source), "Compare how "+strays+" and then "+step.Tensor+" are computed."
			}
			f.against.report(finding)
		}
		if len(wrong) > 0 {
			return
		}
	}
}

func (f *following) reportRounding() {
	c := f.cases[slices.IndexFunc(f.cases, func(c *suite.Case) bool { return slices.ContainsFunc(f.steps[c.Name], isRounded) })]
	step := list.Keep(f.steps[c.Name], isRounded)[0]
	finding := judge.FindingOf(fault.ReducedPrecision)
	finding.Kind, finding.Stage, finding.Case, finding.Source = judge.KindDesignChoice, step.Stage, c.ID(), f.sourceOf(step.Tensor)
	finding.Summary = "it rounds more than float32 does, first at " + step.Tensor + ": " + f.account.Precision
	finding.Explanation = "Each such step has the error that the reference has when it is rounded so."
	finding.Fix = "If that is meant, allow reduced-precision. Every step is then held to its own rounding."
	if f.has(isCoarse) {
		finding.Fix = "Show each layer's result too, under any names. Rounding can then be told from a fault, and allowed."
		f.account.Unproved = append(f.account.Unproved, finding.ID)
	}
	f.against.report(finding)
}

var lineInName = regexp.MustCompile(`^(\S+\.\w+):(\d+)`)

// sourceOf returns the node that a graph's tensor comes from, or the line that a tensor's name begins with.
func (a *against) sourceOf(tensor string) arch.Origin {
	if graph, isGraph := a.Block.(Graph); isGraph {
		node := list.First(graph.Nodes(), func(n steps.Node) bool { return slices.Contains(n.Outputs, tensor) })
		return arch.Origin{Node: node.Name}
	} else if parts := lineInName.FindStringSubmatch(tensor); parts != nil {
		line, _ := strconv.Atoi(parts[2])
		return arch.Origin{File: parts[1], Line: line}
	}
	return arch.Origin{}
}

// explainOverNoise names a fault that lies on top of half precision's noise, from a program's output alone.
func (a *against) explainOverNoise(ctx context.Context, wrong []*trial) bool {
	first := followable(wrong)
	if len(first) == 0 || first[0].Config.DType != suite.Float32 || a.Module != nil || a.Against.Explainer == nil {
		return false
	}
	f := a.tryFollowing(ctx, []Shown{shownOf(first[0].Case, first[0].Answer.Tensors)})
	if f == nil || !f.has(isNamed) || f.has(isInteger) || !f.isConclusive() {
		return false
	}
	f.report(wrong)
	return true
}
