package diagnose

import (
	"cmp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Leftover is what no fault in the catalogue explains.
type Leftover struct {
	// Stage is where the difference first shows, and LocatedBy says how that is known.
	Stage, LocatedBy string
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
	ByStages = "the first of the block's own stages to differ"
	ByProbes = "isolated by probes"
)

func leftoverOf(groups []*group, unsteady string) *Leftover {
	var left []*Observation
	owners := map[*Observation]*group{}
	for _, g := range groups {
		// Where a fault leaves the cases with nothing to compare, only probes can show that there is more.
		blind := slices.ContainsFunc(g.cases, func(o *Observation) bool { return o.Differs && !o.Reproduced })
		for _, o := range g.unexplained {
			if o.Differs && (o.counts || blind && !o.Special && !o.Output().Absent() && !slices.ContainsFunc(g.unexplained, counts)) {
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
		return []float64{boolRank(o.wrongGradient != ""), float64(rankAsExample(o)), boolRank(degenerate), size.Work(), float64(len(o.Inputs))}
	}
	o := slices.MinFunc(left, func(a, b *Observation) int { return slices.Compare(rank(a), rank(b)) })
	t, _ := o.try(owners[o].sets[o.Config.DType], false)
	l := &Leftover{Case: o, Count: len(left), Size: t.worst, Unsteady: unsteady, Gradient: o.wrongGradient}

	if l.Gradient != "" {
		want, _ := (&suite.Case{Expected: o.Want}).Expect(l.Gradient)
		l.Stage, l.Size = strings.TrimPrefix(l.Gradient, "grad."), Gap(o.Tensors[l.Gradient].Data, want.Value.Data)
		return l
	}
	switch emitted, isolated := owners[o].firstDivergingStage(o), isolatedStage(groups); {
	case emitted != "" && !strings.HasPrefix(isolated, emitted+"."):
		l.Stage, l.LocatedBy = emitted, ByStages
	case isolated != "":
		l.Stage, l.LocatedBy = isolated, ByProbes
	default:
		l.Stage = suite.Output
	}
	return l
}

func counts(o *Observation) bool { return o.counts }

func boolRank(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// firstDivergingStage compares the stages that the block emits, if any, with the spec's under the changes
// found. A stage that also differs where the output is right is merely the block's own way of working.
func (g *group) firstDivergingStage(o *Observation) string {
	if len(o.Tensors) < 2 {
		return ""
	}
	var idiosyncratic []string
	const fewControls = 3
	controls := slices.DeleteFunc(g.inOrder(o.Config.DType), func(other *Observation) bool {
		return other.Special || other.Unjudged != nil || other.Output().Absent() || slices.Contains(g.unexplained, other)
	})
	for _, control := range controls[:min(len(controls), fewControls)] {
		idiosyncratic = append(idiosyncratic, g.divergingStages(control)...)
	}
	for _, stage := range g.divergingStages(o) {
		if !slices.Contains(idiosyncratic, stage) {
			return stage
		}
	}
	return ""
}

func (g *group) divergingStages(o *Observation) []string {
	expected, set := o.Want, g.sets[o.Config.DType]
	if len(set) > 0 || o.narrow || !slices.ContainsFunc(expected, suite.Expected.IsStage) {
		expected, _ = spec.Expect(o.model, spec.Options{Change: set.Apply, Stages: true}, false) // none, if shapes do not fit
	}
	var stages []string
	for _, want := range expected {
		want.OwnError *= patience
		if got, emitted := o.Tensors[want.Name]; emitted && want.IsStage() && got.Shape.Equal(want.Value.Shape) && !o.agrees(want) {
			stages = append(stages, want.Name)
		}
	}
	return stages
}

// isolatedStage returns the submodule to which the ladders confine what is unexplained, or "".
func isolatedStage(groups []*group) string {
	var stages []string
	for _, g := range groups {
		if stage := g.isolate(func(o *Observation) bool { return slices.Contains(g.unexplained, o) }); stage != "" {
			stages = append(stages, stage)
		}
	}
	// Only after a branch does a norm act alone, so what a post-norm group says of one is surer.
	index := slices.IndexFunc(stages, func(stage string) bool { return strings.Contains(stage, "norm") })
	if len(stages) == 0 {
		return ""
	}
	return stages[max(index, 0)]
}

// firstPart returns where a fault of the whole block first shows.
func firstPart(groups []*group) string {
	for _, g := range groups {
		if stage := g.isolate(func(o *Observation) bool { return o.Differs }); stage != "" {
			return stage
		}
	}
	return suite.Output
}

// isolate returns the first part of the block that is wrong when it acts alone.
func (g *group) isolate(isWrong func(*Observation) bool) string {
	wrong := slices.DeleteFunc(slices.Clone(g.ladder), func(o *Observation) bool { return o.Skipped || !isWrong(o) })
	in := func(part string) bool {
		return slices.ContainsFunc(wrong, func(o *Observation) bool { return o.Part == part && o.Config.Training == g.ladder[0].Config.Training })
	}
	right := func(role string) bool {
		return Find(g.ladder, role) != nil && !slices.Contains(wrong, Find(g.ladder, role))
	}
	c, layers := g.template.Config, g.layers()
	layer := layers[max(0, slices.IndexFunc(layers, func(l spec.Layer) bool { return !right(probe.Only(l)) }))]
	lastNorm := map[bool]string{false: "norm2", true: "norm3"}[layer.Decoder]
	normIsWrong := c.NormFirst && in(probe.FeedForward) && right(probe.ConstantInput)

	var stage string
	switch {
	case in(probe.Skeleton) && c.IsModel():
		return "embed_tokens"
	case in(probe.Skeleton) && c.NormFirst && c.FinalNorm:
		return "norm"
	case in(probe.Skeleton) && c.NormFirst:
		stage = "residual1"
	case in(probe.Skeleton), normIsWrong && in(probe.SelfAttention):
		stage = "norm1"
	case in(probe.SelfAttention):
		stage = probe.SelfAttention
	case in(probe.CrossAttention):
		stage = probe.CrossAttention
	case normIsWrong:
		stage = lastNorm
	case in(probe.FeedForward) && right(probe.LinearRegime):
		stage = "activation"
	case in(probe.FeedForward):
		stage = probe.FeedForward
	}
	for _, o := range wrong {
		stage = cmp.Or(stage, o.Part)
	}
	if stage == "" && (len(layers) == 1 || len(wrong) == 0) {
		return ""
	}
	return strings.TrimSuffix(layer.Scope+stage, ".")
}
