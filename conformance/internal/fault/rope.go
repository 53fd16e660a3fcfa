package fault

import (
	"cmp"
	"math"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

var otherPairing = map[arch.RoPE]arch.RoPE{arch.Halves: arch.Neighbours, arch.Neighbours: arch.Halves}

var rope = []*Family{
	{
		ID: "rope-pairing", Area: "RoPE",
		Explanation: "RoPE turns pairs of features: i with i + width/2 (halves, as in Hugging Face's Llama) or 2i with 2i + 1 (neighbours, as in Meta's). Weights fit only one.",
		Fix:         "Pair the features as the rope setting says, and give both of a pair the same angle.",
		Forms: []*Form{
			turning("RoPE pairs the features the other way", func(s *spec.Steps) { s.Rotary.Pairing = otherPairing[s.Rotary.Pairing] }),
			turning("the sines and cosines are laid out for the other pairing", func(s *spec.Steps) { s.Table = otherPairing[s.Rotary.Pairing] }),
			turning("the features are paired the other way, and the sines and cosines are not", func(s *spec.Steps) {
				s.Table, s.Rotary.Pairing = s.Rotary.Pairing, otherPairing[s.Rotary.Pairing]
			}),
		},
	},
	{
		ID: "rope-missing", Area: "RoPE",
		Explanation: "RoPE turns queries and keys by their positions. Turning them by the index of the head or the example turns both alike, which changes no score: that is the same as no RoPE.",
		Fix:         "Turn the queries and the keys, use the results, and line the angles up with the length axis.",
		Forms:       []*Form{turning("RoPE has no effect: it is left out, or its angles lie along another axis than the length", func(s *spec.Steps) { s.Turn = false })},
	},
	{
		ID: "rope-axis", Area: "RoPE",
		Explanation: "RoPE acts within each head of the queries and keys, with angles along the length axis. The values are left as they are.",
		Fix:         "Split the heads first, and line the angles up with the length axis. Do not turn the values.",
		Forms: []*Form{
			rotating("RoPE turns by the head's index", func(p *spec.Pass, x *spec.Array, s *spec.Steps, _ []int) *spec.Array {
				return p.Permute(p.Rotate(p.Permute(x, 0, 2, 1, 3), s, spec.Count(0, x.Shape[1])), 0, 2, 1, 3)
			}),
			rotating("RoPE turns the whole projection, as if it were one head", func(p *spec.Pass, x *spec.Array, s *spec.Steps, positions []int) *spec.Array {
				wide, tokens := *s, p.Permute(x, 0, 2, 1, 3)
				wide.Rotary.Width *= x.Shape[1]
				joined := p.Reshape(tokens, x.Shape[0], 1, x.Shape[2], x.Shape[1]*x.Shape[3])
				return p.Permute(p.Reshape(p.Rotate(joined, &wide, positions), tokens.Shape...), 0, 2, 1, 3)
			}),
			fixed("RoPE turns the values too", spec.AtProjection, spec.Unturned, func(s *spec.Steps) { s.Turn = true }),
		},
	},
	{
		ID: "rope-direction", Area: "RoPE",
		Explanation: "A pair (a, b) becomes (a·cos - b·sin, b·cos + a·sin). With other signs the scores still depend on distance, so an untrained model looks right.",
		Fix:         "Negate the sine for the first of each pair only: rotate_half gives (-b, a).",
		Forms: []*Form{
			turning("RoPE turns the other way", func(s *spec.Steps) { s.Sines = [2]float64{1, -1} }),
			turning("both sines are added", func(s *spec.Steps) { s.Sines = [2]float64{1, 1} }),
			turning("both sines are subtracted", func(s *spec.Steps) { s.Sines = [2]float64{-1, -1} }),
		},
	},
	{
		ID: "rope-width", Area: "RoPE",
		Explanation: "With rope_fraction RoPE turns only the first features of each head, and their number is the width in its frequencies.",
		Fix:         "Turn the first rope_fraction × head width features, as if they were a whole head, and pass on the rest.",
		Forms: []*Form{
			reshaped("RoPE turns the whole head", func(r *arch.Rotary, head, _ int) { r.Width = head }).only(spec.Partial),
			reshaped("the frequencies are those of a whole head", func(r *arch.Rotary, head, _ int) {
				r.Base = math.Pow(r.Base, float64(r.Width)/float64(head))
			}).only(spec.Partial),
			rotating("RoPE turns the last features of a head", func(p *spec.Pass, x *spec.Array, s *spec.Steps, positions []int) *spec.Array {
				rolled := func(x *spec.Array, by int) *spec.Array {
					features := make([]int, x.Shape[3])
					for i := range features {
						features[i] = (i + by) % len(features)
					}
					return p.Take(x, 3, features)
				}
				return rolled(p.Rotate(rolled(x, x.Shape[3]-s.Rotary.Width), s, positions), s.Rotary.Width)
			}).only(spec.Partial),
			reshaped("RoPE turns half as many features as it should", func(r *arch.Rotary, _, _ int) { r.Width = r.Width / 4 * 2 }),
			reshaped("RoPE turns a quarter as many features as it should", func(r *arch.Rotary, _, _ int) { r.Width = r.Width / 8 * 2 }),
			reshaped("RoPE turns twice as many features as it should", func(r *arch.Rotary, _, _ int) { r.Width *= 2 }).only(spec.Partial),
			fitted("RoPE turns the first {} features of a head", spec.AtProjection, spec.Rotary, doublings(2, 128), func(s *spec.Steps, width float64) {
				s.Rotary.Width = int(width) / 2 * 2
			}).whole(),
		},
	},
	{
		ID: "rope-base", Area: "RoPE",
		Explanation: "Pair i turns by position × base^(-2i/width). Models differ in their base, and the error grows with the position.",
		Fix:         "Use rope_base from the configuration (10000 if it is absent), and window_rope_base in the layers with a window.",
		Forms: []*Form{
			turning("the exponent is -i/width", func(s *spec.Steps) { s.Rotary.Base = math.Sqrt(s.Rotary.Base) }),
			turning("the exponent is -4i/width", func(s *spec.Steps) { s.Rotary.Base *= s.Rotary.Base }),
			turning("the exponent is +2i/width", func(s *spec.Steps) { s.Rotary.Base = 1 / s.Rotary.Base }),
			reshaped("the exponent is -2i/d_model", func(r *arch.Rotary, _, model int) { r.Base = math.Pow(r.Base, float64(r.Width)/float64(model)) }),
			baseFrom("the layers with a window use rope_base", suite.Config.RotaryBase).only(spec.Windowed),
			baseFrom("the layers with no window use window_rope_base", func(c suite.Config) float64 { return cmp.Or(c.WindowRoPEBase, c.RotaryBase()) }).unless(spec.Windowed),
			fittedTurn("RoPE's base is {}", 0, decades(1, 0, 8), func(r *arch.Rotary, base float64) { r.Base = base }),
			fittedTurn("RoPE's base is {} times rope_base", 0, decades(1, -3, 3), func(r *arch.Rotary, factor float64) { r.Base *= factor }),
		},
	},
	{
		ID: "rope-scaling", Area: "RoPE",
		Explanation: "Long-context models slow some of RoPE's frequencies down, at every length, and YaRN also enlarges the sines and cosines. Short prompts hardly show a mistake.",
		Fix:         "Follow rope_scaling, with its factor, context and magnitude.",
		Forms: long(
			scaling("rope_scaling is ignored", func(s *arch.Scaling) { *s = arch.Scaling{} }),
			scaling("YaRN's magnitude is left out", func(s *arch.Scaling) { s.Magnitude = 0 }),
			scaling("YaRN's magnitude is applied twice", func(s *arch.Scaling) { s.Magnitude *= s.Magnitude }),
			scaling("YaRN's magnitude multiplies the scores only once", func(s *arch.Scaling) { s.Magnitude = math.Sqrt(s.Magnitude) }),
			scaling("no frequency is slowed down", func(s *arch.Scaling) { s.Kind = "" }),
			scaling("every frequency is slowed down", func(s *arch.Scaling) { s.Kind = "linear" }),
			scaling("the frequencies are multiplied by the factor", func(s *arch.Scaling) { s.Factor = 1 / s.Factor }),
			scaling("the frequencies that should be blended are kept", func(s *arch.Scaling) { s.High = s.Low * (1 + 1e-9) }),
			scaling("the frequencies that should be blended are slowed down in full", func(s *arch.Scaling) { s.Low = s.High * (1 - 1e-9) }),
			fittedTurn("the scaling's factor is {}", spec.Scaled, doublings(0.5, 128), func(r *arch.Rotary, factor float64) { r.Scaling.Factor = factor }),
			fittedTurn("the sines and cosines are multiplied by {}", spec.Scaled, []float64{0.5, 0.9, 1.1, 1.5, 3}, func(r *arch.Rotary, by float64) { r.Scaling.Magnitude = by }),
			fittedTurn("the positions are divided by {}", 0, doublings(0.25, 128), func(r *arch.Rotary, factor float64) {
				r.Scaling = arch.Scaling{Kind: "linear", Factor: factor}
			}).unless(spec.Scaled),
			fitted("the scaling's context is {}", spec.AtProjection, spec.Rotary|spec.Scaled, doublings(8, 1<<20), func(s *spec.Steps, context float64) {
				s.Rotary.Scaling.Context = int(context)
			}).whole(),
		),
	},
}

func turning(what string, change func(*spec.Steps)) *Form {
	return fixed(what, spec.AtProjection, spec.Rotary, change)
}

func rotating(what string, rotate func(*spec.Pass, *spec.Array, *spec.Steps, []int) *spec.Array) *Form {
	return turning(what, func(s *spec.Steps) { s.Rotate = rotate })
}

// adjusted changes RoPE once the pass and the heads are known.
func adjusted(what string, change func(r *arch.Rotary, p *spec.Pass)) *Form {
	return turning(what, func(s *spec.Steps) {
		rotate := s.Rotate
		s.Rotate = func(p *spec.Pass, x *spec.Array, s *spec.Steps, positions []int) *spec.Array {
			changed := *s
			change(&changed.Rotary, p)
			return rotate(p, x, &changed, positions)
		}
	})
}

// reshaped changes RoPE in a way that depends on the widths of a head and of the model.
func reshaped(what string, change func(r *arch.Rotary, head, model int)) *Form {
	return adjusted(what, func(r *arch.Rotary, p *spec.Pass) { change(r, p.Attention.HeadWidth, p.Model.Width) })
}

func baseFrom(what string, base func(suite.Config) float64) *Form {
	return adjusted(what, func(r *arch.Rotary, p *spec.Pass) { r.Base = base(p.Config) })
}

func scaling(what string, change func(*arch.Scaling)) *Form {
	return turning(what, func(s *spec.Steps) { change(&s.Rotary.Scaling) }).only(spec.Scaled)
}

func fittedTurn(what string, needs spec.Trait, guesses []float64, change func(*arch.Rotary, float64)) *Form {
	return fitted(what, spec.AtProjection, spec.Rotary|needs, guesses, func(s *spec.Steps, value float64) {
		change(&s.Rotary, value)
	})
}
