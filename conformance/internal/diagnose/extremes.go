package diagnose

import (
	"cmp"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// This file plans the extremes: hard values, every kind of mask, and the sizes of real models. They are modelled
// on a case that the block answered, so they reach it whatever was pinned or skipped.

// Onset says where along an axis a block starts to be wrong.
type Onset struct {
	Axis         string
	Right, Wrong int
}

// planExtremes gives hard values and every kind of mask to each group that has checks.
func (q *Inquiry) planExtremes() []*Observation {
	var all []*Observation
	for _, g := range q.groups {
		size := g.ownSize(q.Maker)
		if g.checks != nil && size.Config.IsHalf() && !q.OwnWeights {
			g.uncounted = q.planProbes(q.Maker.Witnesses(size), false)
			all = append(all, g.uncounted...)
		}
		if g.checks == nil || q.Closed {
			continue
		}
		coarse := size
		if coarse.Config.DType = g.coarsestDType(); size.Large() {
			size = coarse
		}
		if size.Length > probe.LongLength {
			size.Batch = q.Maker.Settings.Batch(1)
		}
		probes := slices.Concat(q.makerFor(g).Masked(size), q.makerFor(g).Hard(size))
		if coarse.Config.DType != size.Config.DType {
			probes = append(probes, q.makerFor(g).Hard(coarse)...)
		}
		planned := q.planFor(g, probes)
		g.cases, all = append(g.cases, planned...), append(all, planned...)
	}
	return all
}

// coarsestDType returns the coarsest precision that the block answered in. Ranges run out there first.
func (g *group) coarsestDType() string {
	return cmp.Or(firstDType(tolerance.CoarsestFirst(), g.cases, answered), g.template.Config.DType)
}

// stretching tries a block at a real model's size along one axis, such as the length.
type stretching struct {
	probe.Stretch
	group  *group
	like   *Observation   // the recorded case whose weights it has, if any
	far    *Observation   // the case at the full size
	nearer []*Observation // smaller ones, if they were needed
}

// planStretches stretches the first group of each kind of layer.
func (q *Inquiry) planStretches() []*stretching {
	var all []*stretching
	stretched := map[string]bool{}
	for _, g := range q.groups {
		if q.Closed || stretched[g.template.Config.Layer] || g.template.Tensors == nil || q.Untold && g.path() != "" {
			continue
		}
		stretched[g.template.Config.Layer] = true
		maker, size := q.Maker, g.ownSize(q.Maker)
		size.Config.DType = g.coarsestDType()
		replied := list.Keep(g.counted(), answered)

		// Making the weights of a whole recorded model again would take longer than running it.
		var like *Observation
		if q.Recorded && size.Huge() {
			like = slices.MinFunc(replied, func(a, b *Observation) int {
				return cmp.Or(cmp.Compare(a.Config.Generate, b.Config.Generate), cmp.Compare(a.Config.DType, b.Config.DType))
			})
			size.Config.DType = like.Config.DType
			maker = &probe.Maker{Settings: maker.Settings, Fixed: true, Causal: maker.Causal, Weights: like.Weights}
		}
		if q.OwnWeights {
			maker = q.makerFor(g)
		}
		for _, s := range maker.Stretches(size, casesOf(replied), len(all) > 0) {
			all = append(all, &stretching{Stretch: s, group: g, like: like})
			all[len(all)-1].far = q.planStretched(all[len(all)-1], s.Far)[0]
		}
	}
	return all
}

// planStretched plans some cases of a stretch. Trained weights give a few huge activations, on which the spec
// rounds less than PyTorch does. So a case with such weights is allowed at least the error recorded for them.
func (q *Inquiry) planStretched(s *stretching, probes ...probe.Probe) []*Observation {
	planned := q.planFor(s.group, probes)
	for _, o := range planned {
		if s.like != nil && len(s.like.Want) > 0 {
			o.leastError = s.like.wantOutput().OwnError
		}
	}
	return planned
}

// stretch sends the far end of each stretch. Where the block refuses that, or is first wrong there, it sends the
// nearer sizes too.
func (q *Inquiry) stretch() error {
	stretches, wasRight := q.planStretches(), !q.differsWhenShort()
	far := list.Map(stretches, func(s *stretching) *Observation { return s.far })
	if err := q.send(byCost(far)); err != nil {
		return err
	}
	var nearer []*Observation
	searching := wasRight
	for _, s := range stretches {
		if s.far.Skipped || s.far.Differs && searching {
			searching = searching && s.far.Skipped // one fault often spoils several stretches
			s.nearer = q.planStretched(s, s.Nearer()...)
			nearer = append(nearer, s.nearer...)
		}
	}
	if err := q.send(byCost(nearer)); err != nil {
		return err
	}

	q.result.Onsets = map[*Observation]Onset{}
	for _, s := range stretches {
		right := s.Of(probe.SizeOf(s.group.template.Case))
		for _, o := range append(s.nearer, s.far) {
			q.result.Counted = append(q.result.Counted, o)
			if o.Skipped {
				continue
			}
			s.group.cases = append(s.group.cases, o)
			if size := s.Of(probe.SizeOf(o.Case)); !o.Differs {
				right = size
			} else if wasRight && right < size && !(o.error() < o.leeway()*o.leeway()*o.Threshold()) { // a faint fault has no onset
				q.result.Onsets[o] = Onset{s.Axis, right, size}
			}
		}
	}
	return nil
}

// everyStretch returns the stretched cases for a block that cannot be asked twice. Of the nearer sizes it leaves out
// the slow ones.
func (q *Inquiry) everyStretch() []*suite.Case {
	var all []*Observation
	seen := map[string]bool{}
	for _, s := range q.planStretches() {
		for _, o := range append(q.planStretched(s, s.Nearer()...), s.far) {
			size := probe.SizeOf(o.Case)
			if !seen[o.ID()] && (o == s.far || size.Scores() < 5e6 && size.Work() < 2e8) {
				seen[o.ID()], all = true, append(all, o)
			}
		}
	}
	return casesOf(byCost(all))
}

// byCost puts the slowest cases last, so that a block that times out has answered the others.
func byCost(observations []*Observation) []*Observation {
	slices.SortStableFunc(observations, func(a, b *Observation) int { return cmp.Compare(a.cost, b.cost) })
	return observations
}
