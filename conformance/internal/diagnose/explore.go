package diagnose

import (
	"cmp"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
)

// explorer is a beam search. It adds moves to a root set until one observation is accounted for. It goes level by
// level, so that fewer moves win. It keeps sets that made the error worse, because adding one true cause often does.
type explorer struct {
	*attempt
	root     fault.Set
	moves    []move
	needed   quality
	children map[string][]node // by the key of their parent, so that a wider search repeats no work
}

// node is a set that the explorer has tried.
type node struct {
	set fault.Set
	// free are the moves whose values were fitted here, and may be fitted again.
	free     []fault.Set
	distance float64
}

func (a *attempt) from(root fault.Set, moves []move) *explorer {
	return &explorer{attempt: a, root: root, moves: moves, needed: excused, children: map[string][]node{}}
}

// explore goes up to depth moves deep, from the width nearest nodes of each level. It stops once a set is found.
func (e *explorer) explore(depth, width int) {
	level := []node{{set: e.root, distance: e.try(e.o, e.root).distance}}
	for ; depth > 0 && len(e.found) == 0; depth-- {
		var next []node
		for _, parent := range level {
			if next = append(next, e.expand(parent)...); len(e.found) > 0 {
				return
			}
		}
		slices.SortStableFunc(next, byDistance)
		next = slices.CompactFunc(next, func(a, b node) bool { return alike(a.distance, b.distance) })
		level = next[:min(len(next), width)]
	}
}

func byDistance(a, b node) int { return cmp.Compare(a.distance, b.distance) }

// alike reports whether two distances are so near that the sets behind them must act the same.
func alike(a, b float64) bool { return math.Abs(a-b) < 1e-9 }

// expand tries each move on a node, and returns those that did not match but did change something.
func (e *explorer) expand(parent node) []node {
	key := e.o.key(parent.set)
	if children, done := e.children[key]; done {
		return children
	}
	var children []node
	for _, m := range e.moves {
		if e.spent() {
			break
		}
		if slices.ContainsFunc(m.changes, parent.set.Clashes) {
			continue
		}
		child := node{set: parent.set.With(m.changes...), free: parent.free}
		if m.fit {
			child.free = append([]fault.Set{m.changes}, parent.free...)
			child.set = e.fit([]*Observation{e.o}, child.set, child.free...)
		}
		t := e.try(e.o, child.set)
		if child.distance = t.distance; t.quality(1) >= e.needed && e.consider(child.set) {
			continue
		}
		if !alike(child.distance, parent.distance) && !math.IsInf(child.distance, 0) {
			children = append(children, child)
		}
	}
	if parent.free != nil && len(e.found) == 0 {
		// The parent's values made up for what it lacked, so the nearest children have theirs fitted again.
		const nearest = 10
		slices.SortStableFunc(children, byDistance)
		for i := range min(len(children), nearest) {
			child := &children[i]
			child.set = e.refit(e.o, child.set, child.free)
			t := e.try(e.o, child.set)
			if child.distance = t.distance; t.quality(1) >= e.needed {
				e.consider(child.set)
			}
		}
	}
	e.children[key] = children
	return children
}

// consider takes a set that matches, and drops the changes that it does not need. It adds the set to found, and
// reports that, if there is evidence for each new form and the earlier observations still match.
func (e *explorer) consider(set fault.Set) bool {
	isNew := func(c fault.Change) bool { return !e.root.Holds(c) }
	best := e.try(e.o, set)
	for _, c := range set.Only(isNew) {
		less := set.Without(func(other fault.Change) bool { return other == c })
		if t := e.try(e.o, less); t.quality(1) >= best.quality(1) && (t.excess <= max(e.o.tight(), best.excess) || best.excess > 1) {
			set = less
		}
	}

	proven := true
	for _, form := range set.Only(isNew).Forms() {
		if !e.shows(e.o, set, func(c fault.Change) bool { return c.Form == form && isNew(c) }) {
			if proven = false; !e.knows(form.Family) {
				return false
			}
		}
	}
	if isAmong(set, e.found) {
		return true
	}
	if !e.keepsAll(set) {
		return false
	}
	if proven {
		e.found = append(e.found, set)
	} else {
		e.unproven = append(e.unproven, set)
	}
	return proven
}

func isAmong(set fault.Set, sets []fault.Set) bool {
	return slices.ContainsFunc(sets, func(other fault.Set) bool { return slices.Equal(set, other) })
}

// tight is the share of the threshold within which the true cause nearly always matches.
// In half precision it says too little, and sets are compared with each other.
func (o *Observation) tight() float64 { return o.orInHalf(0.3, 0) }

// knows reports whether a family has been found already, in this group or another.
func (s *search) knows(family *fault.Family) bool {
	inFamily := func(c fault.Change) bool { return c.Form.Family == family }
	return slices.ContainsFunc(s.set, inFamily) || slices.ContainsFunc(s.hints, inFamily)
}

// choose returns the best of some sets that match, and remembers the others in case it is wrong.
func (s *search) choose(o *Observation, sets []fault.Set) fault.Set {
	const mostRivals = 16
	nearest := s.nearest(o, sets)
	cost := func(set fault.Set) []int {
		t, fitted, rank := s.try(o, set), 0, 0
		families := list.Groups(slices.Concat(set, s.hints), func(c fault.Change) *fault.Family { return c.Form.Family })
		for _, form := range set.Forms() {
			if rank += form.Rank(); form.Fitted() {
				fitted++
			}
		}
		far := t.excess >= o.tight()
		if o.Config.IsHalf() {
			far = !isAmong(set, nearest)
		}
		return []int{-int(t.quality(1)), int(oneIf(far)), len(families), len(set.Forms()), fitted, rank, -len(set)}
	}
	slices.SortStableFunc(sets, func(a, b fault.Set) int { return slices.Compare(cost(a), cost(b)) })
	sets = slices.CompactFunc(sets, slices.Equal)
	if len(sets) > 1 {
		s.rivals = append(s.rivals, sets[:min(len(sets), mostRivals)])
	}
	return sets[0]
}
