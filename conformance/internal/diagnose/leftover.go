package diagnose

import (
	"cmp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Leftover is what no fault in the catalogue explains.
type Leftover struct {
	// The difference starts at Stage or, if From is not empty, somewhere from there to Stage. LocatedBy says how
	// that is known, and is empty if it is not.
	From, Stage, LocatedBy string
	// Gradient, if not empty, is the first wrong tensor after an output that is right.
	Gradient string
	// Unsteady, if not empty, says how the block's answers vary at random.
	Unsteady string
	// Case is the smallest of the Count failing cases that are left, and Size its largest difference.
	Case  *Observation
	Count int
	Size  float64
}

// The ways in which a Leftover is located.
const (
	ByStages        = "the first of the block's own stages to differ"
	ByProbes        = "isolated by probes"
	ByEarlierStages = "or after it: the block's tensors are right before that stage, and none is like it"
	ByLayers        = "the first layer that is wrong by itself"
)

// leftoverOf describes what the groups leave unexplained, or returns nil.
func leftoverOf(groups []*group, unsteady string) *Leftover {
	var left []*Observation
	owners := map[*Observation]*group{}
	for _, g := range groups {
		// Where a fault leaves the cases with nothing to compare, only probes can show that there is more.
		unproved := slices.ContainsFunc(g.cases, func(o *Observation) bool { return o.Differs && !o.Reproduced })
		for _, o := range g.unexplained {
			isTelling := o.counts || unproved && !o.Special && !o.Output().Absent() && !slices.ContainsFunc(g.unexplained, counts)
			if o.StrayError = o.Failure != ""; o.Differs && isTelling && !o.StrayError {
				left, owners[o] = append(left, o), g
			}
		}
	}
	if len(left) == 0 {
		return nil
	}
	// A wrong output comes before a wrong gradient, and a degenerate case shows little.
	rank := func(o *Observation) []float64 {
		size := probe.SizeOf(o.Case)
		degenerate := min(size.Length, o.Config.NHead, o.Config.HeadWidth(), o.Config.DimFeedforward) < 2
		return []float64{oneIf(o.wrongGradient != ""), float64(rankAsExample(o)), oneIf(degenerate), o.cost, float64(len(o.Inputs))}
	}
	o := slices.MinFunc(left, func(a, b *Observation) int { return slices.Compare(rank(a), rank(b)) })
	t := o.quick(owners[o].sets[o.Config.DType])
	l := &Leftover{Case: o, Count: len(left), Size: t.worst, Unsteady: unsteady, Gradient: o.wrongGradient}

	if l.Gradient != "" {
		l.Stage, l.Size = strings.TrimPrefix(l.Gradient, "grad."), Gap(o.Tensors[l.Gradient].Data, o.want(l.Gradient).Value.Data)
		return l
	}
	if o.Output().Absent() {
		l.Stage = suite.Output
		return l
	}
	given, isolated := owners[o].firstDivergingStage(o), isolatedPlace(groups)
	if isolated.Stage == "" && len(owners[o].ladder) > 0 && len(owners[o].layers()) == 1 && o.Group == probe.ExtremeGroup {
		isolated.Stage = o.Part // the ladder shows the rest to be right, and no other branch acts in this case
	}
	switch {
	case given.Stage != "" && !strings.HasPrefix(isolated.Stage, given.Stage+"."):
		l.From, l.Stage, l.LocatedBy = given.From, given.Stage, ByStages
	case isolated.Stage != "":
		l.From, l.Stage, l.LocatedBy = isolated.From, isolated.Stage, ByProbes
	default:
		l.Stage = suite.Output
	}
	return l
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// place is a stage or, if From is not empty, the stages from there to Stage. The zero place is unknown.
type place struct{ From, Stage string }

// firstDivergingStage compares the stages that the block gives, if any, with the spec's under the changes found.
func (g *group) firstDivergingStage(o *Observation) place {
	if len(o.Tensors) < 2 {
		return place{}
	}
	// A stage that is far off where the output is right is the block's own convention, such as scaled queries.
	// One that is a little off there is not: a faint fault may fade before it reaches the output.
	const fewControls, farOff = 3, 0.01
	conventions := map[string]bool{}
	controls := slices.DeleteFunc(g.inOrder(o.Config.DType), func(other *Observation) bool {
		return other.Special || other.Unjudged != nil || other.Output().Absent() || slices.Contains(g.unexplained, other)
	})
	for _, control := range controls[:min(len(controls), fewControls)] {
		for _, want := range g.givenStages(control) {
			if diff, threshold := control.against(want); !(diff <= max(threshold, farOff*tolerance.Largest(want.Value.Data))) {
				conventions[want.Name] = true
			}
		}
	}

	// The place ends at the first stage that is plainly wrong. It begins with the stages just before, if they are near their thresholds.
	var at place
	for _, want := range g.givenStages(o) {
		switch diff, threshold := o.against(want); {
		case conventions[want.Name]:
		case diff <= threshold/2:
			at.From = ""
		case diff <= o.leeway()*threshold:
			at.From = cmp.Or(at.From, want.Name)
		default:
			at.Stage = want.Name
			return at
		}
	}
	return place{}
}

// givenStages returns what is expected of the stages that the block gives in PyTorch's shape.
func (g *group) givenStages(o *Observation) []suite.Expected {
	expected, set := o.Want, g.sets[o.Config.DType]
	if len(set) > 0 || o.narrow || !slices.ContainsFunc(expected, suite.Expected.IsStage) {
		expected, _ = spec.Expect(o.model(), spec.Options{Change: set.Apply, Stages: true}, false) // none, if shapes do not fit
	}
	return list.Drop(expected, func(want suite.Expected) bool {
		return !want.IsStage() || !o.Tensors[want.Name].Shape.Equal(want.Value.Shape) || o.Tensors[want.Name].Absent()
	})
}

// isolatedPlace returns the place to which the ladders confine what is unexplained.
func isolatedPlace(groups []*group) place {
	var places []place
	for _, g := range groups {
		// A trace of a difference in an early part says nothing of where a large one starts.
		const trace = 1e-4
		sizes, worst := map[*Observation]float64{}, 0.0
		for _, o := range g.ladder {
			if slices.Contains(g.unexplained, o) && !o.Output().Absent() {
				t := o.quick(g.sets[o.Config.DType])
				sizes[o] = min(1, t.worst/tolerance.Largest(o.wantOutput().Value.Data))
				worst = max(worst, sizes[o])
			}
		}
		if at := g.isolate(func(o *Observation) bool { return sizes[o] > trace*worst }); at.Stage != "" {
			places = append(places, at)
		}
	}
	// One stage says more than several.
	index := slices.IndexFunc(places, func(at place) bool { return at.From == "" })
	return append(places, place{})[max(index, 0)]
}

// firstPart returns where a fault of the whole block first shows.
func firstPart(groups []*group) string {
	for _, g := range groups {
		if at := g.isolate(differs); at.Stage != "" {
			return at.Stage
		}
	}
	return suite.Output
}

// isolate returns the first part of the block that is wrong when it acts alone.
func (g *group) isolate(isWrong func(*Observation) bool) place {
	wrong := list.Drop(g.ladder, func(o *Observation) bool { return o.Skipped || !isWrong(o) })
	in := func(part string) bool {
		return slices.ContainsFunc(wrong, func(o *Observation) bool { return o.Part == part && o.Config.Training == g.ladder[0].Config.Training })
	}
	is := func(role string, wanted bool) bool {
		return Find(g.ladder, role) != nil && slices.Contains(wrong, Find(g.ladder, role)) != wanted
	}
	const right = true
	c, layers := g.template.Config, g.layers()
	lastNorm := map[bool]string{false: "norm2", true: "norm3"}[c.HasCrossAttention()]

	// A norm before a branch never acts without it, so two more probes must tell them apart.
	attention := func(name, norm string) place {
		if c.NormFirst && !is(name+probe.Values, right) && !is(name+probe.NoNorm, !right) {
			return place{norm, name}
		}
		return place{Stage: name}
	}
	normIsWrong := c.NormFirst && is(probe.LinearRegime, right) && is(probe.LinearNormed, !right)

	var at place
	switch {
	case in(probe.Skeleton) && c.IsModel():
		return place{} // the embeddings, the final norm and the head all act there
	case in(probe.Skeleton) && c.NormFirst && c.FinalNorm:
		return place{Stage: "norm"}
	case in(probe.Skeleton) && c.NormFirst:
		at = place{"residual1", "residual" + strings.TrimPrefix(lastNorm, "norm")}
	case in(probe.Skeleton):
		at = place{"norm1", lastNorm}
	case normIsWrong && in(probe.SelfAttention) && is(probe.SelfAttention+probe.NoNorm, right):
		at.Stage = "norm1"
	case in(probe.SelfAttention):
		at = attention(probe.SelfAttention, "norm1")
	case in(probe.CrossAttention):
		at = attention(probe.CrossAttention, "norm2")
	case normIsWrong:
		at.Stage = lastNorm
	case in(probe.FeedForward) && is(probe.LinearRegime, right) && is(probe.LinearNormed, right):
		at.Stage = "activation"
	case in(probe.FeedForward):
		at.Stage = probe.FeedForward
	}
	for _, o := range wrong {
		at.Stage = cmp.Or(at.Stage, o.Part)
	}
	if len(layers) == 1 || len(wrong) == 0 {
		return at.within(layers[0].Scope())
	}

	// In a stack, the layer is known only if those before it are right alone, and it is not.
	for _, layer := range layers {
		if is(probe.Only(layer), !right) {
			return cmp.Or(at.within(layer.Scope()), place{Stage: strings.TrimSuffix(layer.Scope(), ".")})
		} else if !is(probe.Only(layer), right) {
			break
		}
	}
	return at
}

func (at place) within(scope string) place {
	for _, stage := range []*string{&at.From, &at.Stage} {
		if *stage != "" {
			*stage = scope + *stage
		}
	}
	return at
}
