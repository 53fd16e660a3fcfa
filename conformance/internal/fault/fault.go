// Package fault is the catalogue of ways in which a block goes wrong. A Family has an id and the
// sentences that a user reads; each of its Forms replaces one step of the spec; and a Set of changes,
// each a form at a site, is a guess at what a block does.
package fault

import (
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/spec"
)

// Family is one finding id.
type Family struct {
	ID, Area string
	// Explanation says what PyTorch does and why the difference matters, and Fix what to change.
	Explanation, Fix string
	// Choice is set when published models do this on purpose.
	Choice bool
	// Probe says how a fault that cannot be reproduced to rounding is told apart.
	Probe string
	Forms []*Form
}

// Form is one way to commit a family's fault.
type Form struct {
	Family *Family
	// What says what the block does. A fitted value goes in place of "{}".
	What string
	// At, Needs and Never select the sites where the form applies.
	At           spec.Kind
	Needs, Never spec.Trait
	// Change replaces steps at one site. value is 0 unless the form is fitted.
	Change func(s *spec.Steps, value float64)
	// Guesses are the values, in rising order, from which a fitted form's search starts. It stays between
	// the first and the last, since an absurd value can imitate some other fault.
	Guesses []float64
	// Choice is set when published models take this form on purpose, though not the others of its family.
	Choice bool
	// Whole is set when the value is a count, such as a window's length.
	Whole bool
	// Fades is set when a larger value does less, so that a case which shows nothing rules out only the smaller ones.
	Fades bool
	// Long is set when the form may show only in long sequences.
	Long bool
	// Faint is set when the form can be smaller than the thresholds of half precision. Its signature is then looked for.
	Faint bool
	// Typical is the value that a faint, fitted form usually has.
	Typical float64
	// Vast is set when the form shows only at values past the range of float16.
	Vast bool
	// Sign is what shows the fault when it leaves nothing to compare.
	Sign Sign
	// Stage, if not nil, says where the fault first shows, in place of the site's own stage.
	Stage func(spec.Site) string
	// Partner, if set, is a form that can undo this one on the early probes. Neither would then be
	// let in alone, so the two are also tried together.
	Partner *Form
	// AddsSite is set when the form brings in a site of its own, where the block's other faults may act too.
	AddsSite bool

	rank int // the place in the catalogue, which breaks ties and orders the changes at one site
}

// Sign is evidence for a form other than reproduced numbers.
type Sign uint8

// The signs.
const (
	// ByNumbers is the rule: the form reproduces values that nothing else in the set does.
	ByNumbers Sign = iota
	// ByNaN holds when the block gives NaN in the rows that the form empties.
	ByNaN
	// ByRows holds when the block differs only in the rows that the form empties, and has there what an empty row gets.
	ByRows
	// ByNoise holds when, at a large mean only, the block differs by no more than the form's own rounding.
	ByNoise
	// ByGradients holds when the output is right, and the form reproduces gradients that are not.
	ByGradients
	// ByAllNaN holds when the form and the block both give nothing but NaN, and the block gives numbers elsewhere.
	ByAllNaN
	// ByRounding holds when the form changes only how the spec rounds, and the block's error is like that rounding.
	ByRounding
)

// Catalogue lists every family.
var Catalogue = slices.Concat(norms, residuals, attention, weights, masks, crossAttention, feedForward, dropout, wholeBlock, rope, distance, variants, halfPrecision, classes)

// Forms lists every form of every family, in the catalogue's order.
var Forms = func() []*Form {
	var forms []*Form
	for _, family := range Catalogue {
		for _, form := range family.Forms {
			form.Family, form.rank = family, len(forms)
			forms = append(forms, form)
		}
	}
	return forms
}()

// Lookup returns the family with this id, or nil.
func Lookup(id string) *Family {
	return list.First(Catalogue, func(f *Family) bool { return f.ID == id })
}

// AppliesAt reports whether the form can be committed at a site.
func (f *Form) AppliesAt(site spec.Site) bool {
	return f.At == site.Kind && site.Has(f.Needs) && site.Traits&f.Never == 0
}

// Fitted reports whether the form has a value to be found.
func (f *Form) Fitted() bool { return f.Guesses != nil }

// Mildest returns the value at which the form is held against the cases that a block has right, when one of some
// length is wrong.
func (f *Form) Mildest(length int) float64 {
	switch {
	case f.Fades && f.Whole:
		return max(f.Guesses[0], float64(length-1))
	case f.Fades:
		return slices.Max(f.Guesses)
	case f.Fitted():
		return f.Guesses[0]
	}
	return 0
}

// Rank is the form's place in the catalogue.
func (f *Form) Rank() int { return f.rank }

// Change is a form at one site, in every layer whose scope starts with the site's.
type Change struct {
	Form  *Form
	Site  spec.Site
	Value float64
}

// Reaches reports whether the change acts at a site.
func (c Change) Reaches(site spec.Site) bool {
	return c.Site.Kind == site.Kind && c.Site.Traits == site.Traits && c.Site.Name == site.Name &&
		c.Site.Stage == site.Stage && strings.HasPrefix(site.Scope, c.Site.Scope)
}

// What says what the block does.
func (c Change) What() string {
	return strings.ReplaceAll(c.Form.What, "{}", strconv.FormatFloat(c.Value, 'g', 9, 64))
}

// Stage returns the submodule of a layer where the change first shows.
func (c Change) Stage() string {
	if c.Form.Stage != nil {
		return c.Form.Stage(c.Site)
	}
	return c.Site.Stage
}

// fixed returns a form with no value to fit.
func fixed(what string, at spec.Kind, needs spec.Trait, change func(*spec.Steps)) *Form {
	return &Form{What: what, At: at, Needs: needs, Change: func(s *spec.Steps, _ float64) { change(s) }}
}

// unless keeps a form from the sites with any of some traits.
func (f *Form) unless(never spec.Trait) *Form {
	f.Never |= never
	return f
}

// only keeps a form to the sites with some traits.
func (f *Form) only(needs spec.Trait) *Form {
	f.Needs |= needs
	return f
}

// long marks forms that may show only in long sequences.
func long(forms ...*Form) []*Form {
	for _, form := range forms {
		form.Long = true
	}
	return forms
}

// doublings returns first, twice that, and so on up to last.
func doublings(first, last float64) (values []float64) {
	for ; first <= last; first *= 2 {
		values = append(values, first)
	}
	return values
}

// decades returns sign × {1, 3} × 10^e for e from first to last, in rising order.
func decades(sign float64, first, last int) []float64 {
	var values []float64
	for exponent := first; exponent <= last; exponent++ {
		for _, digit := range []string{"1e", "3e"} {
			value, _ := strconv.ParseFloat(digit+strconv.Itoa(exponent), 64)
			values = append(values, sign*value)
		}
	}
	slices.Sort(values)
	return values
}

func (f *Form) onPurpose() *Form {
	f.Choice = true
	return f
}

func (f *Form) faint(typical float64) *Form {
	f.Faint, f.Typical = true, typical
	return f
}

// fitted returns a form whose value is searched for, starting from some guesses.
func fitted(what string, at spec.Kind, needs spec.Trait, guesses []float64, change func(*spec.Steps, float64)) *Form {
	return &Form{What: what, At: at, Needs: needs, Guesses: guesses, Change: change}
}

func (f *Form) shownBy(sign Sign) *Form {
	f.Sign = sign
	return f
}

func (f *Form) whole() *Form {
	f.Whole = true
	return f
}

func (f *Form) fades() *Form {
	f.Fades = true
	return f
}
