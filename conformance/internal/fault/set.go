package fault

import (
	"cmp"
	"maps"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/spec"
)

// Set is some changes, in a fixed order. Its methods leave it as it is. The empty Set is PyTorch.
type Set []Change

// Apply is the set as spec.Options.Change.
func (s Set) Apply(site spec.Site, usual *spec.Steps) *spec.Steps {
	steps := usual
	for i := range s {
		c := &s[i]
		if c.Site.Kind != site.Kind || !c.Reaches(site) {
			continue
		}
		if steps == usual {
			steps = new(*usual)
		}
		c.Form.Change(steps, c.Value)
	}
	return steps
}

// With returns the set with more changes, which replace those of the same form at the same site.
func (s Set) With(changes ...Change) Set {
	more := append(s.Without(Set(changes).Holds), changes...)
	slices.SortFunc(more, func(a, b Change) int {
		return cmp.Or(cmp.Compare(a.Form.rank, b.Form.rank), cmp.Compare(a.Site.Scope, b.Site.Scope),
			cmp.Compare(a.Site.Name, b.Site.Name), cmp.Compare(a.Site.Stage, b.Site.Stage), cmp.Compare(a.Site.Traits, b.Site.Traits),
			cmp.Compare(a.Value, b.Value))
	})
	return slices.Compact(more)
}

// Without returns the set less the changes that drop selects.
func (s Set) Without(drop func(Change) bool) Set { return list.Drop(s, drop) }

// Only returns the changes that keep selects.
func (s Set) Only(keep func(Change) bool) Set { return list.Keep(s, keep) }

// Holds reports whether the set has this form at this site, at any value.
func (s Set) Holds(c Change) bool {
	return slices.ContainsFunc(s, func(held Change) bool { return held.Form == c.Form && held.Reaches(c.Site) })
}

// Clashes reports whether the set has this family at this site already, in any form.
func (s Set) Clashes(c Change) bool {
	return slices.ContainsFunc(s, func(held Change) bool { return held.Form.Family == c.Form.Family && held.Reaches(c.Site) })
}

// Forms returns each form once.
func (s Set) Forms() []*Form {
	var forms []*Form
	for _, c := range s {
		if !slices.Contains(forms, c.Form) {
			forms = append(forms, c.Form)
		}
	}
	return forms
}

// Of selects the changes of a form.
func Of(form *Form) func(Change) bool { return func(c Change) bool { return c.Form == form } }

// Cause is the changes that are reported under one id.
type Cause struct {
	Family  *Family
	Changes Set
}

// Causes sorts the changes under as few ids as cover them, in the catalogue's order.
func (s Set) Causes() []Cause {
	wider := s.widerFamilies()
	idOf := func(c Change) *Family { return cmp.Or(wider[c.Form.Family], c.Form.Family) }
	return list.Map(list.Groups(s, idOf), func(changes []Change) Cause { return Cause{idOf(changes[0]), changes} })
}

// widerFamilies handles the three ids for ignored masks, which overlap. Padding that is ignored in both
// attentions is one fault, and so are masks of every kind that are ignored in just the same places.
func (s Set) widerFamilies() map[*Family]*Family {
	places := func(families ...*Family) map[spec.Trait]bool {
		found := map[spec.Trait]bool{}
		for _, c := range s {
			if slices.Contains(families, c.Form.Family) {
				found[c.Site.Traits&(spec.Cross|spec.Float)] = true
			}
		}
		return found
	}
	switch {
	case maps.Equal(places(maskIgnored), places(paddingIgnored, memoryPaddingIgnored)):
		return map[*Family]*Family{paddingIgnored: maskIgnored, memoryPaddingIgnored: maskIgnored}
	case len(places(paddingIgnored)) > 0:
		return map[*Family]*Family{memoryPaddingIgnored: paddingIgnored}
	}
	return nil
}
