package tolerance

import (
	"math"
	"slices"
)

// The names of the precisions, as a case's dtype gives them.
const (
	Float32 = "float32"
	Float64 = "float64"
)

// Precision is a floating-point format in which cases are computed.
type Precision struct {
	Name string
	// Roundoff is the largest relative error of one rounding, and Largest is the largest finite value.
	Roundoff, Largest float64
	// The reference's rounding is measured as the gap between its results in this precision and in Other.
	Other string
	// Rule turns that gap into the reference's own error in this precision. A tensor passes within Margin times that.
	Rule func(gap float64) float64
}

// precisions is in order from the coarsest to the finest.
var precisions = []Precision{
	{Name: Float32, Roundoff: 0x1p-24, Largest: math.MaxFloat32, Other: Float64, Rule: func(gap float64) float64 { return gap }},
	// The gap is float32's error, and float64 has 29 more bits of mantissa.
	{Name: Float64, Roundoff: 0x1p-53, Largest: math.MaxFloat64, Other: Float32, Rule: func(gap float64) float64 { return gap * 0x1p-29 }},
}

// Of returns the precision with this name. Any other name, such as none, gets the default, float32.
func Of(dtype string) Precision {
	for _, p := range precisions {
		if p.Name == dtype {
			return p
		}
	}
	return Of(Float32)
}

// Names returns the name of every precision, from the coarsest to the finest.
func Names() []string {
	var names []string
	for _, p := range precisions {
		names = append(names, p.Name)
	}
	return names
}

// FinestFirst returns Names in reverse.
func FinestFirst() []string {
	names := Names()
	slices.Reverse(names)
	return names
}

// FinerThan returns how many times smaller this precision's rounding is than another's.
func (p Precision) FinerThan(dtype string) float64 { return Of(dtype).Roundoff / p.Roundoff }
