package diagnose

import (
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/probe"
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
