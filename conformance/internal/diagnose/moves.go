package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/goblock/arch"
)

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
