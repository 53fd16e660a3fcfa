package diagnose

import (
	"runtime/debug"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
)

// This file saves time and memory where the settings demand a real model's widths, at which a layer takes a gigabyte.

// open sends the cases and groups them. It holds back the costliest ones, and returns those that it sent.
func (q *Inquiry) open(planned []*Observation) ([]*Observation, error) {
	var first, doubles, gradients []*Observation
	for _, o := range planned {
		switch {
		case q.Closed || o.Group != probe.GeneratedGroup || !probe.SizeOf(o.Case).Huge():
			first = append(first, o)
		case o.Config.Gradients && q.Narrow != nil && !q.Maker.Settings.Has("gradients"):
			gradients = append(gradients, o)
		case o.Config.DType == suite.Float64 && inFloat32(o, planned) != nil:
			doubles = append(doubles, o)
		default:
			first = append(first, o)
		}
	}
	if err := q.send(first); err != nil {
		return nil, err
	}

	// A block that answers in float32 gets one case in float64. It is not the first, whose weights are dense.
	var later []*Observation
	if taken := list.Keep(doubles, func(o *Observation) bool { return answered(inFloat32(o, first)) }); len(taken) > 0 {
		later, doubles = []*Observation{taken[min(1, len(taken)-1)]}, nil
	}
	if q.excuseNarrow(first) && len(gradients) > 0 && !slices.ContainsFunc(first, differs) {
		later = append(later, gradients[0])
	}
	if err := q.send(slices.Concat(doubles, later)); err != nil {
		return nil, err
	}
	first = append(first, doubles...)
	q.organise(first) // without the later ones, or the probes would be modelled on them
	for _, g := range q.groups {
		g.cases = append(g.cases, list.Drop(later, func(o *Observation) bool {
			return o.Skipped || groupKey(o.Config) != groupKey(g.template.Config)
		})...)
	}
	return append(first, later...), nil
}

// release hands back the memory of a huge case's dense weights at once, since the block needs as much again.
func (o *Observation) release() {
	if o.Role == probe.Plain && probe.SizeOf(o.Case).Huge() {
		debug.FreeOSMemory()
	}
}

// inFloat32 returns the float32 twin of a case, or nil.
func inFloat32(o *Observation, among []*Observation) *Observation {
	return list.First(among, func(other *Observation) bool { return other.Name == o.Name && other.Config.DType == suite.Float32 })
}

// isNarrow reports whether a case is narrower than the settings demand. The block need not be right there.
func (q *Inquiry) isNarrow(c suite.Config) bool { return q.Narrow != nil && q.Narrow.Settings.Match(c) }

// excuseNarrow skips the narrow cases whose output is wrong, and reports whether there are any.
func (q *Inquiry) excuseNarrow(observations []*Observation) (some bool) {
	for _, o := range observations {
		if q.isNarrow(o.Config) && o.Differs && !o.passes(o.wantOutput()) {
			o.Skipped, o.Differs, some = true, false, true
			o.Excuse = "the output differs at the narrow widths at which gradients are compared"
		}
	}
	return some
}

func (q *Inquiry) hasNarrowLadder(g *group) bool {
	return len(g.ladder) > 0 && q.isNarrow(g.ladder[0].Config)
}

// dropRightLadders lets the search find a fault that only the wide block has, which a narrow ladder would rule out.
func (q *Inquiry) dropRightLadders(groups []*group) {
	for _, g := range groups {
		if q.hasNarrowLadder(g) && !slices.ContainsFunc(g.ladder, differs) {
			g.ladder = nil
		}
	}
}

// dropNarrowFaults drops what a narrow ladder shows, unless some case that counts needs it too.
func (q *Inquiry) dropNarrowFaults(groups []*group) {
	if !slices.ContainsFunc(groups, q.hasNarrowLadder) {
		return
	}
	for _, cause := range allChanges(groups...).Causes() {
		ofCause := cause.Changes.Holds
		isNeeded := func(g *group) bool {
			return slices.ContainsFunc(g.counted(), func(o *Observation) bool {
				set := g.sets[o.Config.DType]
				return o.Differs && slices.ContainsFunc(set, ofCause) && !(o.gapBetween(set, set.Without(ofCause)) <= o.Threshold())
			})
		}
		if slices.ContainsFunc(groups, isNeeded) {
			continue
		}
		for _, g := range groups {
			for dtype, set := range g.sets {
				g.sets[dtype] = set.Without(ofCause)
			}
		}
	}
}
