package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/goblock/arch"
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

// move is some changes that are added to a set together, usually one form at several sites. If fit is set, the
// form's value is yet to be found.
type move struct {
	changes fault.Set
	fit     bool
}

// knownMoves spreads the forms already found, with their values, to more sites.
func (s *search) knownMoves(o *Observation, root fault.Set) []move {
	sites := slices.DeleteFunc(o.visit(root), o.Silences)
	var moves []move
	var seen, together fault.Set
	for _, known := range slices.Concat(root, s.hints) {
		like := fault.Change{Form: known.Form, Value: known.Value, Site: spec.Site{Scope: known.Site.Scope}}
		if slices.Contains(seen, like) {
			continue
		}
		seen = append(seen, like)
		changes := changesLike(like, sites, root, s.isHarmless)
		for _, group := range siteGroups(changes) {
			moves = append(moves, move{changes: group})
		}
		together = together.With(changes.Without(together.Clashes)...)
	}
	if len(together.Forms()) > 1 {
		moves = append(moves, move{changes: together})
	}
	return moves
}

// newMoves puts each form at the sites within a scope. It keeps the changes that pass the filter, or all if that is nil.
func (s *search) newMoves(o *Observation, root fault.Set, forms []*fault.Form, scope string, filter func(fault.Change) bool) []move {
	sites := slices.DeleteFunc(o.visit(root), o.Silences)
	more := withAddedSites(o, root, forms, sites)
	var moves []move
	for _, form := range forms {
		if form.Sign == fault.ByNoise && !hasLargeMean(o) || form.Sign == fault.ByRounding {
			continue
		}
		like := fault.Change{Form: form, Value: form.Mildest(lengthOf(o)), Site: spec.Site{Scope: scope}}
		here := changesLike(like, sites, root, filter)
		for _, changes := range siteGroups(here) {
			moves = append(moves, move{changes, form.Fitted()})
		}
		if changes := changesLike(like, more, root, filter); len(changes) > len(here) {
			moves = append(moves, move{changes, form.Fitted()})
		}
		if form.Partner != nil && slices.Contains(forms, form.Partner) {
			for _, changes := range siteGroups(changesLike(like, sites, root, nil)) {
				moves = append(moves, move{changes: changes.With(recast(changes, form, fault.Change{Form: form.Partner})...)})
			}
		}
	}
	return moves
}

// withAddedSites returns the sites that there would be if root had a form that adds one. Only the
// skeleton's probes need them, because such a form shows there at once.
func withAddedSites(o *Observation, root fault.Set, forms []*fault.Form, sites []spec.Site) []spec.Site {
	for _, form := range forms {
		if adding := changesLike(fault.Change{Form: form}, sites, root, nil); form.AddsSite && o.Part == probe.Skeleton && len(adding) > 0 {
			return o.visit(root.With(adding[0]))
		}
	}
	return nil
}

func (s *search) allMoves(o *Observation, root fault.Set, scope string) []move {
	return slices.Concat(s.knownMoves(o, root), s.newMoves(o, root, s.forms, scope, s.isHarmless))
}

// changesLike returns a change at each site where its form applies and root lacks its family.
func changesLike(like fault.Change, sites []spec.Site, root fault.Set, filter func(fault.Change) bool) fault.Set {
	var changes fault.Set
	for _, site := range sites {
		if !like.Form.AppliesAt(site) || !strings.HasPrefix(site.Scope, like.Site.Scope) {
			continue
		}
		c := like
		c.Site, c.Site.Scope = site, like.Site.Scope
		if !slices.Contains(changes, c) && !root.Clashes(c) && (filter == nil || filter(c)) {
			changes = append(changes, c)
		}
	}
	return changes
}

// siteGroups returns the groups of sites that one line of code might serve: all of them, those of one
// submodule, those of one sort, and each alone.
func siteGroups(changes fault.Set) []fault.Set {
	var groups []fault.Set
	for _, label := range []func(spec.Site) string{
		func(spec.Site) string { return "" },
		func(site spec.Site) string { return site.Stage },
		sortOf,
		func(site spec.Site) string { return site.Stage + site.Name },
	} {
		for _, c := range changes {
			group := changes.Only(func(other fault.Change) bool { return label(other.Site) == label(c.Site) })
			if !isAmong(group, groups) {
				groups = append(groups, group)
			}
		}
	}
	return groups
}

// sortOf names the sites that one helper function might serve.
func sortOf(site spec.Site) string {
	if site.Role == arch.Gate || site.Role == arch.Up {
		site.Role = arch.Down
	}
	return fmt.Sprint(site.Role, site.Traits&(spec.Padding|spec.Slice|spec.Weights|spec.Windowed|spec.HeadsNormed))
}

// revisions returns sets that differ from the current one in a choice that was open, and that account for
// everything so far just as well. The choice is between rivals, or of a value, which is fitted again with o included.
func (s *search) revisions(o *Observation) []fault.Set {
	var sets []fault.Set
	offer := func(set fault.Set) {
		if !slices.Equal(set, s.set) && !isAmong(set, sets) && !s.spent() && s.keepsAll(set) {
			sets = append(sets, set)
		}
	}
	for _, rivals := range slices.Backward(s.rivals) {
		for _, from := range rivals {
			for _, to := range rivals {
				for _, set := range exchanges(s.set, from, to) {
					offer(set)
				}
			}
		}
	}
	for _, form := range s.set.Forms() {
		for _, sibling := range form.Family.Forms {
			set := recast(s.set, form, fault.Change{Form: sibling})
			if free := set.Only(fault.Of(sibling)); sibling.Fitted() && slices.ContainsFunc(free, o.reachedBy) && (form.Fitted() || len(s.unexplained) == 0) {
				witnesses := s.fittedOn[form]
				offer(s.fit(append([]*Observation{o}, witnesses[max(0, len(witnesses)-2):]...), set, free))
			}
		}
	}
	return sets
}

// exchanges returns the set as it would be if to had been chosen in place of its rival, from. The form that was
// chosen may have spread to more sites since.
func exchanges(set, from, to fault.Set) []fault.Set {
	from, to = from.Without(func(c fault.Change) bool { return slices.Contains(to, c) }),
		to.Without(func(c fault.Change) bool { return slices.Contains(from, c) })
	var sets []fault.Set
	if len(from.Forms()) == 1 && len(to.Forms()) == 1 && from[0].Form != to[0].Form {
		sets = append(sets, recast(set, from[0].Form, to[0]))
	}
	if !slices.ContainsFunc(from, func(c fault.Change) bool { return !set.Holds(c) }) {
		sets = append(sets, set.Without(from.Holds).With(to...))
	}
	return sets
}

// recast puts another form, with its value, at every site of a form.
func recast(set fault.Set, form *fault.Form, as fault.Change) fault.Set {
	isRecast := func(c fault.Change) bool { return c.Form == form && as.Form.AppliesAt(c.Site) }
	changes := list.Map(set.Only(isRecast), func(c fault.Change) fault.Change {
		as.Site = c.Site
		return as
	})
	return set.Without(isRecast).With(changes...)
}
