package diagnose

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
)

// A fault can be smaller than the thresholds of half precision, and still be plain to see. Its signature is how it moves
// the output. Rounding has no reason to point that way, so the block has the fault if its error is mostly the signature.

// leastSignature is the size, in the spec's own errors, below which a rounded constant could pass for a fault.
const leastSignature = 0.7

// magnifiers returns the answered probes on which signatures are looked for.
func (g *group) magnifiers() []*Observation {
	return slices.DeleteFunc(slices.Concat(g.cases, g.uncounted), func(o *Observation) bool {
		return o.Skipped || !probe.Is(o.Case, probe.Magnified) && o.counts || !allFinite(o) ||
			!o.Output().Shape.Equal(o.wantOutput().Value.Shape)
	})
}

// signature returns how a set moves the output from that under a smaller one, and what the block adds to the latter.
func (o *Observation) signature(set, base fault.Set) (signature, residual []float64) {
	with, without := o.predict(set), o.predict(base)
	if with.misfit || without.misfit {
		return nil, nil
	}
	return o.inSpreads(with.Data, without.Data), o.inSpreads(o.Output().Data, without.Data)
}

// bears reports whether the reply has a signature in full, and nothing else but rounding.
func (o *Observation) bears(set, base fault.Set, least float64) bool {
	const fewestTokens, fewestValues = 8, 100
	signature, residual := o.signature(set, base)
	if size := probe.SizeOf(o.Case); size.Batch*size.Length < fewestTokens || len(signature) < fewestValues {
		least *= 3 // a token's errors go together, so a few may point any way
	}
	if signature == nil || !(rootMeanSquare(signature) >= least) {
		return false
	}
	projection := floats.Dot(residual, signature) / floats.Dot(signature, signature)
	left := rootMeanSquare(floats.SubTo(signature, residual, signature))
	return math.Abs(projection-1) < 0.25 && left < 0.7*rootMeanSquare(residual) && left < 1.5
}

// faintChanges returns each faint form at all the sites of some probes, and then at fewer.
func faintChanges(probes []*Observation, base fault.Set) (groups []fault.Set) {
	sites := probes[0].visit(base)
	for _, form := range fault.Forms {
		if form.Faint {
			groups = append(groups, siteGroups(changesLike(fault.Change{Form: form, Value: form.Mildest(0)}, sites, base, nil))...)
		}
	}
	return groups
}

// findFaint returns the faint faults that a group has beside those that the search found, with the probe that shows each.
func (q *Inquiry) findFaint(g *group) (causes []Cause) {
	probes := g.magnifiers()
	if len(probes) == 0 || len(g.unexplained) > 0 {
		return nil
	}
	s := &search{ctx: q.ctx, budget: math.MaxInt, set: g.sets[probes[0].Config.DType], witnesses: probes, noise: 0.2}
	for {
		var sets []fault.Set
		shownBy := map[*fault.Form]*Observation{}
		for _, changes := range faintChanges(probes, s.set) {
			// What is left of a fault that was fitted inexactly can look like another. The activation's probe is not at that risk.
			if len(s.set) > 0 && !q.Lenient && changes[0].Form.At != spec.AtActivation {
				continue
			}
			for _, o := range probes {
				set, least := s.set.With(changes...), leastSignature
				if !slices.ContainsFunc(changes, o.reachedBy) || s.try(o, s.set).rms < least*0.75 {
					continue
				}
				if changes[0].Form.Fitted() { // a fitted value finds something in any noise
					set, least = s.fit([]*Observation{o}, set, changes), 2*least
				}
				if o.bears(set, s.set, least) && s.spoilsNone(probes, set) {
					sets, shownBy[changes[0].Form] = append(sets, set), o
					break
				}
			}
		}
		if len(sets) == 0 {
			return causes
		}
		best := s.choose(probes[0], sets)
		changes := best.Without(s.set.Holds)
		o := shownBy[changes[0].Form]
		causes = append(causes, Cause{Cause: changes.Causes()[0], Stage: firstStage(o, changes), Size: o.gapBetween(best, s.set), Case: o})
		s.set = best
	}
}

// spoilsNone reports whether a set leaves each probe about as near to its reply as it was.
func (s *search) spoilsNone(probes []*Observation, set fault.Set) bool {
	return !slices.ContainsFunc(probes, func(o *Observation) bool {
		return s.try(o, set).rms > 1.2*s.try(o, s.set).rms+0.1
	})
}

// addFaint adds the faint faults of every group to the causes.
func (q *Inquiry) addFaint() {
	for _, g := range q.groups {
		for _, found := range q.findFaint(g) {
			if !q.result.Found(found.Family) {
				q.result.Causes = append(q.result.Causes, found)
			}
		}
	}
}

// unseen returns the faults that a block could have and yet pass in half precision, in the catalogue's order.
func (q *Inquiry) unseen() []*fault.Family {
	hidden := map[*fault.Family]bool{}
	for _, g := range q.groups {
		if !g.template.Config.IsHalf() {
			continue
		}
		probes := list.Keep(g.magnifiers(), counts)
		if len(probes) == 0 && slices.ContainsFunc(q.groups, func(other *group) bool { return len(other.magnifiers()) > 0 }) {
			continue
		}
		sites := g.template.visit(nil)
		for _, form := range fault.Forms {
			changes := changesLike(fault.Change{Form: form}, sites, nil, nil)
			if len(changes) > 0 && !hidden[form.Family] {
				hidden[form.Family] = q.mayHide(form, changes, probes, g.template)
			}
		}
	}
	return list.Keep(fault.Catalogue, func(f *fault.Family) bool { return hidden[f] })
}

// mayHide reports whether a form, at some sites, might get past the probes.
func (q *Inquiry) mayHide(form *fault.Form, changes fault.Set, probes []*Observation, template *Observation) bool {
	switch {
	case form.Sign == fault.ByNoise: // in float32 it is lost in the rounding of its input
		return slices.ContainsFunc(changes, func(c fault.Change) bool { return !c.Site.Has(spec.Uncentred) })
	case form.Sign == fault.ByRounding:
		return !slices.ContainsFunc(q.result.Counted, func(o *Observation) bool { return !o.Skipped && sumsAreLong(o, form.At) })
	case form.Fades && form.Whole: // a window of 4,096 takes a few keys in thousands from a few queries
		return slices.ContainsFunc(q.result.Counted, func(o *Observation) bool { return !o.Skipped && lengthOf(o) > 1024 })
	case form.Vast:
		return template.Config.DType == suite.Float16
	case !form.Faint:
		return false
	}
	for i := range changes {
		changes[i].Value = form.Typical
	}
	if template.effectOf(changes) < 1e-9 {
		return false // it is what this configuration asks for
	}
	return !slices.ContainsFunc(probes, func(o *Observation) bool {
		signature, _ := o.signature(changes, nil)
		return signature != nil && rootMeanSquare(signature) >= 2*leastSignature
	})
}

// sumsAreLong reports whether a case has sums, at a kind of site, that would show if they were kept in half precision.
func sumsAreLong(o *Observation, at spec.Kind) bool {
	if at == spec.AtAttention {
		return lengthOf(o) > 4096
	}
	return o.Config.DModel >= 1024
}
