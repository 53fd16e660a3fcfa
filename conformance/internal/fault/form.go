package fault

import "github.com/torchparity/torchparity/conformance/internal/spec"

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
