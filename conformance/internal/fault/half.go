package fault

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/arch"
)

// The families of half precision that a diagnosis names by a sign.
var (
	ScoresOverflow = &Family{
		ID: "scores-overflow", Area: "Half precision",
		Explanation: "float16 ends at 65,504. The product q·k passes that sqrt(head width) times sooner than the scaled score does, and the softmax of infinity is NaN. Trained models reach such products.",
		Fix:         "Scale the queries before the product, or keep the scores in float32, as scaled_dot_product_attention does.",
		Probe:       "Two cases give each query the same key. The block answers the one whose products fit in float16, and not the one in which only the scaled scores fit.",
	}
	FillOverflow = &Family{
		ID: "mask-fill-overflow", Area: "Half precision",
		Explanation: "A fill of -1e9 is minus infinity in float16. Multiplied by the 0 of a visible key it gives NaN, and masked_fill refuses it.",
		Fix:         "Select with masked_fill or where, and fill with minus infinity or torch.finfo(dtype).min.",
		Probe:       "With a mask, the block gives nothing but NaN, or stops because a number overflows its dtype.",
		Forms: []*Form{fixed("the mask is multiplied by a fill that is infinite in float16", spec.AtMask, spec.Float16, func(s *spec.Steps) {
			s.Read = s.Read.Then(eachValue(func(v float64) float64 { return (1 - shown(v)) * spec.Hidden }))
		}).shownBy(ByAllNaN)},
	}
)

var halfPrecision = []*Family{
	ScoresOverflow,
	{
		ID: "squares-overflow", Area: "Half precision",
		Explanation: "The square of 256 is infinite in float16, and the norm then gives zeros. Trained models have activations in the thousands.",
		Fix:         "Cast the norm's input to float32, and cast its result back.",
		Forms: []*Form{
			overflowing("the norm's squares overflow float16", slices.Max),
			overflowing("the norm's sum of squares overflows float16", floats.Sum),
			overflowing("the norm's variance overflows float16", func(squares []float64) float64 { return floats.Sum(squares) / float64(len(squares)) }),
		},
	},
	FillOverflow,
	{
		ID: "rope-precision", Area: "Half precision",
		Explanation: "bfloat16 cannot count past 256, nor float16 past 2,048, and a rounded frequency is multiplied by the position. Late tokens turn by the wrong angle, which short prompts do not show.",
		Fix:         "Keep the positions, frequencies and angles in float32, and cast only the sines and cosines. Casting a module also rounds its buffers.",
		Forms: long(
			roundedAngle("RoPE's positions, frequencies and angles are in half precision", func(round rounding, position, frequency float64) float64 {
				return round(round(position) * round(frequency))
			}),
			roundedAngle("RoPE's frequencies are rounded to half precision", func(round rounding, position, frequency float64) float64 {
				return position * round(frequency)
			}),
			roundedAngle("RoPE's positions are counted in half precision", func(round rounding, position, frequency float64) float64 {
				return round(position) * frequency
			}),
			roundedAngle("RoPE's angles are rounded to half precision", func(round rounding, position, frequency float64) float64 {
				return round(float64(float32(position) * float32(frequency)))
			}),
			roundedAngle("RoPE's positions and frequencies are rounded to half precision", func(round rounding, position, frequency float64) float64 {
				return round(position) * round(frequency)
			}),
			allInHalf("RoPE's table is computed in half precision throughout", false),
			allInHalf("RoPE's table is computed in half precision throughout, as 1 over a power", true),
		),
	},
	{
		ID: "half-sums", Area: "Half precision",
		Explanation: "PyTorch adds in float32 and rounds the total once. A running sum in half precision rounds at every term, and stops growing at 256 (bfloat16) or 2,048 (float16) times a term.",
		Fix:         "Keep running sums in float32.",
		Probe:       "The block is right where sums are short, and where they are long it errs as such a sum does.",
		Forms: []*Form{
			halfSums("the norm's sums are kept in half precision", spec.AtNorm),
			halfSums("attention's sums are kept in half precision", spec.AtAttention),
			halfSums("the matrix products' sums are kept in half precision", spec.AtWeight),
		},
	},
}

// overflowing makes a token's variance infinite if what the block holds of its squares is past float16.
func overflowing(what string, held func(squares []float64) float64) *Form {
	return fixed(what, spec.AtNorm, spec.Float16, func(s *spec.Steps) {
		variance, largest := s.Variance, tolerance.Of(tolerance.Float16).Largest
		s.Variance = func(p *spec.Pass, x, centred *spec.Array) *spec.Array {
			squares, width := p.Mul(centred, centred).Data, x.Shape[len(x.Shape)-1]
			return p.Replace(variance(p, x, centred), math.Inf(1), func(token int) bool { return held(squares[token*width:][:width]) > largest })
		}
	})
}

type rounding = func(float64) float64

func roundedAngle(what string, angle func(round rounding, position, frequency float64) float64) *Form {
	return turning(what, func(s *spec.Steps) {
		s.Angle = func(p *spec.Pass, position int, frequency float64) float64 {
			return angle(p.Precision.Round, float64(position), frequency)
		}
	}).only(spec.Half)
}

// allInHalf also rounds each step on the way to a frequency.
func allInHalf(what string, inverted bool) *Form {
	return rotating(what, func(p *spec.Pass, x *spec.Array, s *spec.Steps, positions []int) *spec.Array {
		rough, round := *s, p.Precision.Round
		rough.Frequency = func(r arch.Rotary, pair int) float64 {
			exponent := round(float64(2*pair) / float64(r.Width))
			if inverted {
				return round(1 / round(math.Pow(round(r.Base), exponent)))
			}
			return round(math.Pow(round(r.Base), -exponent))
		}
		rough.Angle = func(_ *spec.Pass, position int, frequency float64) float64 {
			return round(round(float64(position)) * frequency)
		}
		return p.Rotate(x, &rough, positions)
	}).only(spec.Half).unless(spec.Scaled)
}

func halfSums(what string, at spec.Kind) *Form {
	return fixed(what, at, spec.Half, func(s *spec.Steps) { s.HalfSums = true }).shownBy(ByRounding)
}
