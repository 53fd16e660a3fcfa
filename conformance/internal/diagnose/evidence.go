package diagnose

import (
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

// shows reports whether an observation is evidence for part of a set.
func (s *search) shows(o *Observation, set fault.Set, part func(fault.Change) bool) bool {
	with, without := s.try(o, set), s.try(o, set.Without(part))
	quality := with.quality(1)
	if quality <= without.quality(1) {
		return false
	}
	// A sign counts only while all else is accounted for, because an unknown fault could give it too.
	clean := len(s.unexplained) == 0 || slices.Index(s.accounted, o) >= 0
	switch set[slices.IndexFunc(set, part)].Form.Sign {
	case fault.ByNaN:
		return clean && (quality == exact || quality == loose && with.sawNaN)
	case fault.ByRows:
		_, proved := o.prove(set)
		return clean && proved
	case fault.ByNoise:
		return clean && hasLargeMean(o)
	case fault.ByAllNaN:
		inMask := func(c fault.Change) bool { return c.Form.At == spec.AtMask && c.Form.Sign != fault.ByAllNaN }
		return clean && quality == exact && with.sawNaN && slices.ContainsFunc(s.accounted, allFinite) && !slices.ContainsFunc(slices.Concat(set, s.hints), inMask)
	}
	// A threshold near the size of the output would let anything match.
	share := o.orInHalf(0.01, 1)
	return quality >= loose && (with.improvesOn(without, o.Config.IsHalf()) || clean && with.nanPattern) && with.threshold <= max(tolerance.Largest(o.Output().Data), tolerance.Largest(o.wantOutput().Value.Data))*share
}

// dropUnproven removes each form that nothing needs any more. If something is left unexplained, it also
// removes those seen only under special weights, where the unknown fault may just have looked like them.
func (s *search) dropUnproven() {
	for _, form := range s.set.Forms() {
		rest := s.set.Without(fault.Of(form))
		needed := slices.ContainsFunc(s.accounted, func(o *Observation) bool {
			return o.thorough(rest).quality(1) < o.thorough(s.set).quality(1)
		})
		if needed && len(s.unexplained) > 0 {
			needed = slices.ContainsFunc(s.accounted, func(o *Observation) bool {
				// A value that follows the heads' width by some unknown rule would be another in the real cases.
				elsewhere := form.Fitted() && (form.At == spec.AtAttention || form.At == spec.AtProjection) && o.Config.HeadWidth() != s.headWidth
				// Which tensor a branch reads shows only while the branches before it act.
				elsewhere = elsewhere || form.At == spec.AtSublayer && form.Needs != 0 && o.Part != ""
				return !elsewhere && (form.Sign == fault.ByNoise || s.isSound(o)) && s.shows(o, s.set, fault.Of(form))
			})
		}
		if needed {
			continue
		}
		s.set = rest
		s.accounted = slices.DeleteFunc(s.accounted, func(o *Observation) bool {
			lost := o.thorough(rest).quality(o.leeway()) == missed && !o.barelyMisses(rest)
			if lost {
				s.unexplained = append(s.unexplained, o)
			}
			return lost
		})
		s.dropUnproven() // what has become unexplained may have been another form's proof
		return
	}
}

// isSound reports whether a match on an observation can be trusted while others are unexplained. Its weights
// must be ordinary, and the plainest case of each part that acts in it must be accounted for. Otherwise it
// may be a case, say of one token, in which two faults give the same numbers.
func (s *search) isSound(o *Observation) bool {
	return !o.Special && !slices.ContainsFunc(s.unexplained, func(missed *Observation) bool {
		plainest := missed.Role != "" && missed.Role == missed.Part
		return missed == s.first || missed.Part == probe.Skeleton || plainest && (o.Part == "" || o.Part == missed.Part)
	})
}
