package diagnose

import (
	"slices"
	"sync"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
)

// A strategy is one way to extend the set, so that it accounts for one more observation.
type strategy struct {
	name string
	// needsOutput is set when the strategy adds a new fault, which an error has no numbers to prove.
	needsOutput bool
	// firstMissOnly is set when it is too costly to repeat. Later misses are likely to have the same unknown cause.
	firstMissOnly bool
	// ownBudget is set when it brings a budget of its own, and so is tried even if the search has spent that.
	ownBudget bool
	try       func(*attempt)
}

// strategies are tried in this order, the cheapest first, until one finds a set.
var strategies = []strategy{
	{name: "a fault that waits for length", needsOutput: true, firstMissOnly: true, ownBudget: true, try: (*attempt).waitsForLength},
	{name: "known faults at more sites", try: func(a *attempt) { a.from(a.set, a.knownMoves(a.o, a.set)).explore(4, 2) }},
	{name: "an earlier choice revised", try: func(a *attempt) {
		a.revised = a.revisions(a.o)
		a.acceptRevised(loose)
	}},
	{name: "a new fault at a new site", needsOutput: true, try: func(a *attempt) {
		if len(a.accounted) > 0 {
			a.from(a.set, a.newMoves(a.o, a.set, a.forms, "", a.isNewSite)).explore(1, 1)
		}
	}},
	{name: "a new fault at any site", needsOutput: true, try: func(a *attempt) {
		a.anyFault = a.from(a.set, a.allMoves(a.o, a.set, ""))
		a.anyFault.explore(1, 1)
	}},
	// A value that is fixed, where it should follow the configuration, looks right until the configuration changes.
	{name: "a fixed value", needsOutput: true, firstMissOnly: true, try: func(a *attempt) {
		fitted := list.Keep(a.forms, (*fault.Form).Fitted)
		a.from(a.set, a.newMoves(a.o, a.set, fitted, "", nil)).explore(1, 1)
	}},
	{name: "a known fault that leaves nothing to compare", try: func(a *attempt) {
		a.found = a.unproven
		a.acceptRevised(excused)
	}},
	{name: "a new fault in one layer", needsOutput: true, firstMissOnly: true, try: func(a *attempt) {
		for _, scope := range a.scopes {
			a.scoped = append(a.scoped, a.from(a.set, a.allMoves(a.o, a.set, scope)))
			a.scoped[len(a.scoped)-1].explore(1, 1)
		}
	}},
	{name: "several new faults", needsOutput: true, firstMissOnly: true, try: (*attempt).combine},
}

// attempt is the strategies' work on one observation.
type attempt struct {
	*search
	o *Observation
	// found are the sets that account for o, with evidence for each new form. Those in unproven lack it for a known form.
	found, unproven []fault.Set
	// revised, anyFault and scoped are left by one strategy for those after it.
	revised  []fault.Set
	anyFault *explorer
	scoped   []*explorer
}

// explain returns a set that accounts for one more observation.
func (s *search) explain(o *Observation) (fault.Set, bool) {
	// The first miss gets most of the budget.
	firstMiss := len(s.unexplained) == 0
	if s.floor = s.budget / 3; !firstMiss {
		s.floor = s.budget * 7 / 8
	}
	// After a miss, a counted case is worth a search only while the unknown cause does not seem to touch everything.
	const manyMisses = 40
	everywhere := len(s.unexplained) >= manyMisses || slices.ContainsFunc(s.unexplained, isWhole)
	affordable := sync.OnceValue(func() bool { return !s.spent() && s.budget >= 10*o.work && (!o.counts || !everywhere) })
	a := &attempt{search: s, o: o}
	for _, strategy := range strategies {
		if !strategy.ownBudget && !affordable() {
			break
		}
		if strategy.needsOutput && o.Output().Absent() || strategy.firstMissOnly && !firstMiss {
			continue
		}
		if strategy.try(a); len(a.found) > 0 {
			return s.choose(o, a.found), true
		}
	}
	return nil, false
}

// waitsForLength tries the few faults that wait for a long sequence. One run of such a case can cost more than the whole
// budget, so they have their own.
func (a *attempt) waitsForLength() {
	const runs = 100
	if longer := isLong(a.o) || a.o.HasTag(suite.Extreme) && lengthOf(a.o) > lengthOf(a.first); a.giveUp || !longer {
		return
	}
	defer func(budget, floor int) { a.budget, a.floor = budget, floor }(a.budget, a.floor)
	a.o.visit(a.set)
	a.budget, a.floor = a.budget+runs*a.o.work, 0
	a.from(a.set, a.knownMoves(a.o, a.set)).explore(1, 1)
	long := list.Keep(a.forms, func(f *fault.Form) bool { return f.Long })
	moves := a.newMoves(a.o, a.set, long, "", a.isHarmless)
	if a.o.Config.IsHalf() { // several of its own faults may match, and the nearest is wanted
		own := list.Drop(moves, func(m move) bool { return m.changes[0].Form.Needs&spec.Half == 0 })
		a.from(a.set, slices.CompactFunc(own, func(a, b move) bool { return a.changes[0].Form == b.changes[0].Form })).explore(1, 1)
	}
	for _, m := range moves {
		a.from(a.set, []move{m}).explore(1, 1)
	}
	if !isLong(a.o) { // a window in the wrong layers is two changes
		a.budget += 5 * runs * a.o.work
		a.from(a.set, moves).explore(2, 8)
	}
}

// acceptRevised takes each revised set that accounts for the observation at least this well.
func (a *attempt) acceptRevised(least quality) {
	a.found = append(a.found, list.Keep(a.revised, func(set fault.Set) bool { return a.try(a.o, set).quality(1) >= least })...)
}

// combine adds several faults at once, in ever wider searches. It also starts from revised sets, and tries
// faults that sit in only one layer.
func (a *attempt) combine() {
	if a.anyFault.explore(3, 1); len(a.found) > 0 {
		return
	}
	const mostRevised = 6
	explorers := []*explorer{a.anyFault}
	for _, root := range a.revised[:min(len(a.revised), mostRevised)] {
		explorers = append(explorers, a.from(root, a.allMoves(a.o, root, "")))
	}
	explorers = append(explorers, a.scoped...)
	for _, shape := range []struct{ depth, width int }{{1, 1}, {3, 3}, {2, 40}} {
		for _, e := range explorers {
			e.explore(shape.depth, shape.width)
		}
	}
}

// explainEmptiedRows is for a reply that has values in rows which the set empties. A second fault in a mask may be
// why they are not empty. It fits no fill, because a block with a harmless one, such as -1e9, has values there too.
func (s *search) explainEmptiedRows(o *Observation) (fault.Set, bool) {
	s.floor = s.budget * 3 / 4
	inMask := func(c fault.Change) bool { return c.Form.At == spec.AtMask || c.Form.At == spec.AtOwnMask }
	unfitted := list.Drop(s.forms, (*fault.Form).Fitted)
	known := slices.DeleteFunc(s.knownMoves(o, s.set), func(m move) bool { return len(m.changes.Without(inMask)) > 0 })
	others := s.newMoves(o, s.set, unfitted, "", func(c fault.Change) bool { return inMask(c) && s.isHarmless(c) })
	e := (&attempt{search: s, o: o}).from(s.set, slices.Concat(known, others))
	e.needed = exact
	if e.explore(1, 1); len(e.found) == 0 {
		return nil, false
	}
	return s.choose(o, e.found), true
}
