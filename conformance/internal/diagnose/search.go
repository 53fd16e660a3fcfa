package diagnose

import (
	"context"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/goblock/arch"
)

// patience is how far past its threshold a case may be and still be passed over on the way up the ladder.
// A difference that barely shows could be fitted by many faults, and another case will show it better.
const patience = 4

// search takes a group's observations in order, and keeps the smallest set of changes that accounts for all
// those so far. Each probe brings in little that is new, so few changes are left to try at each.
type search struct {
	ctx context.Context
	// forms may be added to the set, anywhere or in one of the scopes.
	forms  []*fault.Form
	scopes []string
	// hints are changes found elsewhere, whose forms are tried first.
	hints fault.Set
	// rivals holds groups of changes that some observation could not tell apart.
	rivals [][]fault.Set
	// headWidth is that of the block's own cases.
	headWidth int
	// giveUp ends the search at its first miss.
	giveUp bool
	// budget is the work that is left, and floor is where the observation in hand must stop.
	budget, floor int

	set fault.Set
	// first opens the sweep, and lastChoice is the latest observation before firstMiss to have added a form.
	first, lastChoice, firstMiss *Observation
	accounted, unexplained       []*Observation
	slack                        float64
	// cleared counts the accounted observations that each change is known to leave as they are, or is -1.
	cleared map[fault.Change]int
	// fittedOn holds the observations from which each form's value came.
	fittedOn map[*fault.Form][]*Observation
}

// run looks for the set, starting from s.set. A wrong set can match an early probe, which shows little, and
// then fit no other. So after a miss the search starts again, with the missed probe earlier.
func (s *search) run(observations []*Observation) {
	again := *s
	s.sweep(observations)
	if len(s.unexplained) == 0 || s.giveUp || s.lastChoice == nil || s.firstMiss == nil {
		return
	}
	missed := s.firstMiss
	reordered := slices.DeleteFunc(slices.Clone(observations), func(o *Observation) bool { return o == missed })
	again.budget, again.giveUp = again.budget/2, true
	place := slices.Index(reordered, s.lastChoice)
	if s.lastChoice.Part == probe.Skeleton {
		place = 0 // the skeleton's probes are the least telling of all
	}
	again.sweep(slices.Insert(reordered, place, missed))
	if len(again.unexplained) == 0 {
		*s = again
	}
}

func (s *search) sweep(observations []*Observation) {
	s.firstMiss, s.lastChoice = nil, nil
	s.first, s.accounted, s.unexplained, s.slack = observations[0], nil, nil, patience
	s.cleared, s.fittedOn = map[fault.Change]int{}, map[*fault.Form][]*Observation{}
	atFirstMiss := 0
	for _, o := range observations {
		if s.account(o); s.firstMiss == nil && len(s.unexplained) > 0 {
			if s.firstMiss, atFirstMiss = o, len(s.set); s.giveUp {
				return
			}
		}
	}
	if missed := s.unexplained; len(missed) > 0 && len(s.set) != atFirstMiss {
		s.unexplained = nil // what was found later may be what these lacked
		for _, o := range missed {
			s.account(o)
		}
	}

	for _, o := range slices.Clone(s.accounted) {
		if o.counts && o.Differs && s.thorough(o, s.set).quality(1) == missed {
			s.accounted = slices.DeleteFunc(s.accounted, func(other *Observation) bool { return other == o })
			s.slack = 1
			clear(s.cleared)
			s.account(o)
		}
	}
	s.preferUnfitted()
	s.dropUnproven()
}

func (s *search) account(o *Observation) {
	switch s.thorough(o, s.set).quality(s.slack) {
	case missed:
		set, found := s.explain(o)
		if !found {
			s.unexplained = append(s.unexplained, o)
			return
		}
		s.adopt(o, set)
	case loose:
		if !o.counts && len(s.unexplained) == 0 {
			s.lookBehindEmptiedRows(o)
		}
	}
	s.accounted = append(s.accounted, o)
}

// lookBehindEmptiedRows finds a fault in a mask that accounts for rows which another fault would empty.
// It fits no new fill: a block with a harmless one, such as -1e9, has values in such rows too.
func (s *search) lookBehindEmptiedRows(o *Observation) {
	s.floor = s.budget * 3 / 4
	inMask := func(c fault.Change) bool { return c.Form.At == spec.AtMask || c.Form.At == spec.AtOwnMask }
	unfitted := slices.DeleteFunc(slices.Clone(s.forms), (*fault.Form).Fitted)
	known := slices.DeleteFunc(s.knownMoves(o, s.set), func(m move) bool { return len(m.changes.Without(inMask)) > 0 })
	others := s.newMoves(o, s.set, unfitted, "", func(c fault.Change) bool { return inMask(c) && s.isHarmless(c) })
	e := (&attempt{search: s, o: o}).from(s.set, slices.Concat(known, others))
	e.needed = exact
	if e.explore(1, 1); len(e.found) > 0 {
		s.adopt(o, s.choose(o, e.found))
	}
}

func (s *search) adopt(o *Observation, set fault.Set) {
	if slices.ContainsFunc(s.set, func(c fault.Change) bool { return !slices.Contains(set, c) }) {
		clear(s.cleared)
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

func (s *search) try(o *Observation, set fault.Set) *outcome {
	const overhead = 200 // so that looking up what is known is not free
	t, work := o.try(set, false)
	s.budget -= work + overhead
	return t
}

// thorough is try for a set that is already believed, so it is outside the budget.
func (s *search) thorough(o *Observation, set fault.Set) *outcome {
	t, _ := o.try(set, true)
	return t
}

// keeps reports whether a set accounts for an observation as well as the current set does.
func (s *search) keeps(o *Observation, set fault.Set) bool {
	now, then := s.thorough(o, s.set), *s.try(o, set)
	if then.excess > 1 && now.threshold > then.threshold { // measured under the current set, so likely the truer
		then.excess = then.worst / now.threshold
	}
	return then.quality(patience) >= now.quality(patience)
}

// keepsAll is keeps for every observation so far.
func (s *search) keepsAll(set fault.Set) bool {
	return !slices.ContainsFunc(s.accounted, func(o *Observation) bool { return !s.keeps(o, set) })
}

// isHarmless reports whether a change leaves the observations so far as they are. It asks only the few
// that are likeliest to rule it out, as whatever is accepted is checked against them all.
func (s *search) isHarmless(c fault.Change) bool {
	const enough = 3
	from := s.cleared[c]
	if from < 0 || from == len(s.accounted) {
		return from >= 0
	}
	telling := slices.DeleteFunc(slices.Clone(s.accounted[from:]), func(o *Observation) bool { return !o.reachedBy(c) })
	slices.SortStableFunc(telling, func(a, b *Observation) int { return b.tells(c) - a.tells(c) })
	s.cleared[c] = len(s.accounted)
	if slices.ContainsFunc(telling[:min(len(telling), enough)], func(o *Observation) bool { return !s.spent() && !s.keeps(o, s.set.With(c)) }) {
		s.cleared[c] = -1
	}
	return s.cleared[c] >= 0
}

// tells scores how likely a change is to show in a probe: most where every weight is drawn and its part acts.
func (o *Observation) tells(c fault.Change) int {
	part, score := probe.PartOf(c.Site), 0
	if o.Part == "" || o.Part == part || strings.HasPrefix(part, "norm") && o.Part != probe.Skeleton {
		score += 2
	}
	if !o.Special {
		score++
	}
	return score
}

// isNewSite reports whether no observation so far has come to a change's site.
func (s *search) isNewSite(c fault.Change) bool {
	return !slices.ContainsFunc(s.accounted, func(o *Observation) bool { return o.reachedBy(c) })
}

// suspectScopes returns the layers of a stack in which a fault might sit alone.
func suspectScopes(layers []*arch.Block, observations []*Observation) []string {
	const few = 4
	var all, scopes []string
	for _, layer := range layers {
		all = append(all, layer.Scope)
		if slices.ContainsFunc(observations, func(o *Observation) bool { return o.Differs && o.Role == probe.Only(layer) }) {
			scopes = append(scopes, layer.Scope)
		}
	}
	if len(scopes) == 0 && len(layers) > 1 {
		scopes = all
	}
	scopes = scopes[:min(len(scopes), few)]
	if strings.HasPrefix(layers[0].Scope(), "encoder.") {
		scopes = append([]string{"encoder.", "decoder."}, scopes...)
	}
	return scopes
}
