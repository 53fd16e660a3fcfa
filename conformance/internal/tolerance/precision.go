package tolerance

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/list"
)

// The names of the precisions, as a case's dtype gives them.
const (
	BFloat16 = "bfloat16"
	Float16  = "float16"
	Float32  = "float32"
	Float64  = "float64"
)

// Precision is a floating-point format in which cases are computed.
type Precision struct {
	Name string
	// Roundoff is the largest relative error of one rounding, and Largest is the largest finite value.
	Roundoff, Largest float64
	// Half is set for the 16-bit formats. They are sent only when asked for, and judged by [Spreads] and [Excess].
	Half bool
	// Tiniest is a half precision's smallest positive value. For bfloat16 it leaves out those that kernels flush to zero.
	Tiniest float64
	// In the others, the reference's rounding is measured as the gap between its results in this precision and in Other.
	Other string
	// Rule turns that gap into the reference's own error in this precision. A tensor passes within Margin times that.
	Rule func(gap float64) float64
}

// precisions is in order from the coarsest to the finest.
var precisions = []Precision{
	{Name: BFloat16, Roundoff: 0x1p-8, Largest: 0x1.fep127, Half: true, Tiniest: smallestNormal, Rule: func(gap float64) float64 { return gap * 0x1p16 }},
	{Name: Float16, Roundoff: 0x1p-11, Largest: 65504, Half: true, Tiniest: 0x1p-24, Rule: func(gap float64) float64 { return gap * 0x1p13 }},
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

// Names returns the precisions in which cases are recorded, and sent unasked, from the coarsest to the finest.
func Names() []string {
	return slices.DeleteFunc(CoarsestFirst(), func(name string) bool { return Of(name).Half })
}

// CoarsestFirst returns the name of every precision.
func CoarsestFirst() []string {
	return list.Map(precisions, func(p Precision) string { return p.Name })
}

// FinestFirst returns CoarsestFirst in reverse.
func FinestFirst() []string {
	names := CoarsestFirst()
	slices.Reverse(names)
	return names
}

// FinerThan returns how many times smaller this precision's rounding is than another's.
func (p Precision) FinerThan(dtype string) float64 { return Of(dtype).Roundoff / p.Roundoff }

// Round returns the nearest value of a half precision, with ties to even. It does not overflow.
func (p *Precision) Round(value float64) float64 {
	// Adding a number whose last bit has the spacing wanted makes the processor do the rounding.
	const exponent = 0x7ff << 52
	spacing := math.Float64frombits(math.Float64bits(value)&exponent) * 2 * p.Roundoff
	if spacing < p.Tiniest {
		spacing = p.Tiniest
	} else if spacing > 0x1p900 {
		return value
	}
	shift := spacing * 0x1.8p52
	return value + shift - shift
}
