package diagnose

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/arch"
)

// patience is how many times its threshold a difference may be, and still be passed over at first. Many faults
// could fit a difference that barely shows, and a later case will show it better.
func (o *Observation) patience() float64 { return o.orInHalf(4, 2.5) }

// leeway is how many times its threshold a difference may be, and still not count against a set. In half precision
// the thresholds are wide already.
func (o *Observation) leeway() float64 { return o.orInHalf(o.patience(), 1.3) }

// search takes a group's observations in order, and keeps the smallest set that accounts for all those so far.
// Each brings in little that is new, so few changes are left to try at each.
type search struct {
	ctx context.Context
	// forms may be added to the set, either in every layer or in one of the scopes.
	forms  []*fault.Form
	scopes []string
	// hints are changes that were found in other groups. They are tried first.
	hints fault.Set
	// rivals holds lists of sets that some observation could not tell apart.
	rivals [][]fault.Set
	// headWidth is that of the block's own cases.
	headWidth int
	// witnesses help to choose between sets in half precision. Sets within noise of one, in the spec's own errors, are equal there.
	witnesses []*Observation
	noise     float64
	// giveUp ends the search at the first observation that is unexplained.
	giveUp bool
	// budget is the arithmetic that is left. The work on one observation stops when it falls to floor.
	budget, floor int

	set                    fault.Set
	accounted, unexplained []*Observation
	// first is the first observation of all, and firstMiss the first to be left unexplained. lastChoice is the last one
	// before that miss to add a form, so a wrong choice was most likely made there.
	first, firstMiss, lastChoice *Observation
	// harmless says, for a change, how many of accounted it is known to leave as they are. It is -1 if it spoils one.
	harmless map[fault.Change]int
	// fittedOn holds the observations from which each form's value came.
	fittedOn map[*fault.Form][]*Observation
}

// run looks for the set, starting from s.set. An early case shows little, so a wrong set can match it and then fit no
// other. If that may have happened, the search starts again with the first unexplained case before that one.
func (s *search) run(observations []*Observation) {
	again := *s
	s.sweep(observations)
	defer s.blameRounding()
	if len(s.unexplained) == 0 || s.giveUp || s.lastChoice == nil || s.firstMiss == nil {
		return
	}
	missed := s.firstMiss
	reordered := list.Drop(observations, func(o *Observation) bool { return o == missed })
	again.budget, again.giveUp = again.budget/2, true
	place := slices.Index(reordered, s.lastChoice)
	if s.lastChoice.Part == probe.Skeleton {
		place = 0 // the skeleton's cases show the least of all
	}
	if again.sweep(slices.Insert(reordered, place, missed)); len(again.unexplained) == 0 {
		*s = again
	}
}

// sweep goes through the observations once, and then back to those that it missed or passed over.
func (s *search) sweep(observations []*Observation) {
	s.first, s.firstMiss, s.lastChoice, s.accounted, s.unexplained = observations[0], nil, nil, nil, nil
	s.harmless, s.fittedOn = map[fault.Change]int{}, map[*fault.Form][]*Observation{}
	sizeAtMiss := 0
	for _, o := range observations {
		if s.account(o, o.patience()); s.firstMiss == nil && len(s.unexplained) > 0 {
			if s.firstMiss, sizeAtMiss = o, len(s.set); s.giveUp {
				return
			}
		}
	}
	if missed := s.unexplained; len(s.set) != sizeAtMiss { // what was found later may be what these lacked
		s.unexplained = nil
		for _, o := range missed {
			s.account(o, o.patience())
		}
	}
	passedOver := slices.Clone(s.accounted)
	if s.first.Config.IsHalf() { // the plainest difference says the most
		slices.SortStableFunc(passedOver, func(a, b *Observation) int {
			return cmp.Compare(b.thorough(s.set).excess, a.thorough(s.set).excess)
		})
	}
	for _, o := range passedOver {
		if o.counts && o.Differs && o.thorough(s.set).quality(1) == missed {
			s.accounted = slices.DeleteFunc(s.accounted, func(other *Observation) bool { return other == o })
			clear(s.harmless)
			s.account(o, 1)
		}
	}
	s.dropUnproven()
}

// account extends the set if an observation is more than slack thresholds from it, or else leaves that unexplained.
func (s *search) account(o *Observation, slack float64) {
	switch quality := o.thorough(s.set).quality(slack); {
	case quality == missed:
		set, found := s.explain(o)
		if !found && !o.barelyMisses(s.set) {
			s.unexplained = append(s.unexplained, o)
			return
		}
		if found {
			s.adopt(o, set)
		}
	case quality == loose && !o.counts && len(s.unexplained) == 0:
		if set, found := s.explainEmptiedRows(o); found {
			s.adopt(o, set)
		}
	}
	s.accounted = append(s.accounted, o)
}

// adopt makes a set that was found on an observation the current one.
func (s *search) adopt(o *Observation, set fault.Set) {
	if slices.ContainsFunc(s.set, func(c fault.Change) bool { return !slices.Contains(set, c) }) {
		clear(s.harmless)
	}
	for _, form := range set.Without(func(c fault.Change) bool { return slices.Contains(s.set, c) }).Forms() {
		s.fittedOn[form] = append(s.fittedOn[form], o)
	}
	if s.firstMiss == nil && len(s.unexplained) == 0 && len(set.Forms()) > len(s.set.Forms()) {
		s.lastChoice = o
	}
	s.set = set
}

func (s *search) spent() bool { return s.budget <= s.floor || s.ctx.Err() != nil }

// try compares a reply with the spec under a set, and charges the budget for it.
func (s *search) try(o *Observation, set fault.Set) *outcome {
	const overhead = 200 // so that looking up what is known is not free
	t, work := o.try(set, false)
	s.budget -= work + overhead
	return t
}

// keeps reports whether a set accounts for an observation as well as the current set does.
func (s *search) keeps(o *Observation, set fault.Set) bool {
	now, then := o.thorough(s.set), *s.try(o, set)
	if then.excess > 1 && now.threshold > then.threshold && !o.Config.IsHalf() { // the current set's threshold was measured more carefully
		then.excess = then.worst / now.threshold
	}
	return then.quality(o.leeway()) >= now.quality(o.leeway())
}

// keepsAll is keeps for every observation so far.
func (s *search) keepsAll(set fault.Set) bool {
	return !slices.ContainsFunc(s.accounted, func(o *Observation) bool { return !s.keeps(o, set) })
}

// isHarmless reports whether a change leaves the observations so far as they are. It asks only the few
// that are likeliest to rule it out, as whatever is accepted is checked against them all.
func (s *search) isHarmless(c fault.Change) bool {
	const enough = 3
	if c.Site.Has(spec.Half) && c.Site.Kind == spec.AtProjection {
		return true // a change to both the queries and the keys may have been too faint to see, where one to either is not
	}
	from := s.harmless[c]
	if from < 0 || from == len(s.accounted) {
		return from >= 0
	}
	telling := list.Keep(s.accounted[from:], func(o *Observation) bool { return o.reachedBy(c) })
	slices.SortStableFunc(telling, func(a, b *Observation) int { return b.wouldShow(c) - a.wouldShow(c) })
	s.harmless[c] = len(s.accounted)
	if slices.ContainsFunc(telling[:min(len(telling), enough)], func(o *Observation) bool { return !s.spent() && !s.keeps(o, s.set.With(c)) }) {
		s.harmless[c] = -1
	}
	return s.harmless[c] >= 0
}

// wouldShow scores how likely a change is to show in a case. That is likeliest where its part acts and the weights are ordinary.
func (o *Observation) wouldShow(c fault.Change) int {
	part := probe.PartOf(c.Site)
	acts := o.Part == "" || o.Part == part || strings.HasPrefix(part, "norm") && o.Part != probe.Skeleton
	return int(2*oneIf(acts) + oneIf(!o.Special))
}

// isNewSite reports whether no observation so far has come to a change's site.
func (s *search) isNewSite(c fault.Change) bool {
	return !slices.ContainsFunc(s.accounted, func(o *Observation) bool { return o.reachedBy(c) })
}

// suspectScopes returns the layers of a stack in which a fault might sit alone.
func suspectScopes(layers []*arch.Block, observations []*Observation) []string {
	const few = 4
	suspects := list.Keep(layers, func(layer *arch.Block) bool {
		return slices.ContainsFunc(observations, func(o *Observation) bool { return o.Differs && o.Role == probe.Only(layer) })
	})
	if len(suspects) == 0 && len(layers) > 1 {
		suspects = layers
	}
	scopes := list.Map(suspects[:min(len(suspects), few)], (*arch.Block).Scope)
	if strings.HasPrefix(layers[0].Scope(), "encoder.") {
		scopes = append([]string{"encoder.", "decoder."}, scopes...)
	}
	return scopes
}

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
