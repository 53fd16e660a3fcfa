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
	// A sign counts only while all else is accounted for, as an unknown fault could give it too.
	clean := len(s.unexplained) == 0 || slices.Index(s.accounted, o) >= 0
	switch set[slices.IndexFunc(set, part)].Form.Sign {
	case fault.ByNaN:
		return clean && (quality == exact || quality == loose && with.sawNaN)
	case fault.ByRows:
		_, proved := o.prove(set)
		return clean && proved
	case fault.ByNoise:
		return clean && hasLargeMean(o)
	}
	return quality >= loose && (with.improvesOn(without) || clean && with.nanPattern) && with.threshold <= max(tolerance.Largest(o.Output().Data), tolerance.Largest(o.wantOutput().Value.Data))/100
}

// dropUnproven removes each form that nothing needs any more. If something is left unexplained, it also
// removes those seen only under special weights, where the unknown fault may just have looked like them.
func (s *search) dropUnproven() {
	for _, form := range s.set.Forms() {
		rest := s.set.Without(fault.Of(form))
		needed := slices.ContainsFunc(s.accounted, func(o *Observation) bool {
			return s.thorough(o, rest).quality(1) < s.thorough(o, s.set).quality(1)
		})
		if needed && len(s.unexplained) > 0 {
			needed = slices.ContainsFunc(s.accounted, func(o *Observation) bool {
				// A value that follows the heads' width by some unknown rule would be another in the real cases.
				elsewhere := form.Fitted() && (form.At == spec.AtAttention || form.At == spec.AtProjection) && o.Config.HeadWidth() != s.headWidth
				return !elsewhere && (form.Sign == fault.ByNoise || s.isSound(o)) && s.shows(o, s.set, fault.Of(form))
			})
		}
		if needed {
			continue
		}
		s.set = rest
		s.accounted = slices.DeleteFunc(s.accounted, func(o *Observation) bool {
			lost := s.thorough(o, rest).quality(patience) == missed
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
// must not be special, and the plainest probe of each part that acts in it must be accounted for. Else it
// may be a case so degenerate, say of one token, that two faults are the same there.
func (s *search) isSound(o *Observation) bool {
	return !o.Special && !slices.ContainsFunc(s.unexplained, func(missed *Observation) bool {
		plainest := missed.Role != "" && missed.Role == missed.Part
		return missed == s.first || missed.Part == probe.Skeleton || plainest && (o.Part == "" || o.Part == missed.Part)
	})
}

// preferUnfitted replaces a fitted form whose value has a name of its own, as a fill of 0 has.
func (s *search) preferUnfitted() {
	for _, fitted := range s.set.Forms() {
		for _, form := range s.forms {
			if !fitted.Fitted() || form.Fitted() || form.At != fitted.At || form.Sign != fault.ByNumbers || len(s.fittedOn[fitted]) == 0 {
				continue
			}
			set := recast(s.set, fitted, fault.Change{Form: form})
			worse := func(o *Observation) bool { return s.try(o, set).quality(1) < s.thorough(o, s.set).quality(1) }
			if !slices.ContainsFunc(set, fault.Of(fitted)) && !slices.ContainsFunc(slices.Concat(s.fittedOn[fitted], s.accounted), worse) {
				s.set = set
				break
			}
		}
	}
}
