package fault

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/spec"
)

var otherNormOrder = &Form{
	What: "pre-norm and post-norm are exchanged", At: spec.AtSublayer, Stage: numberedAs("norm"),
	Change: func(s *spec.Steps, _ float64) { s.NormFirst = !s.NormFirst },
}

var norms = []*Family{
	{
		ID: "norm-placement", Area: "Norm",
		Explanation: "With norm_first a sublayer is x + f(norm(x)); without it, norm(x + f(x)). Weights trained for one order are wrong in the other.",
		Fix:         "Follow norm_first: x = x + f(norm(x)) when it is true, and x = norm(x + f(x)) when it is false.",
		Forms:       []*Form{otherNormOrder},
	},
	{
		ID: "norm-eps-value", Area: "Norm",
		Explanation: "The norm adds layer_norm_eps to the variance. Another value matters most where the variance is small.",
		Fix:         "Use layer_norm_eps from the configuration (PyTorch's default is 1e-5).",
		Forms: []*Form{
			fitted("eps is {}", spec.AtNorm, 0, slices.Concat([]float64{0}, decades(1, -12, 0)), func(s *spec.Steps, eps float64) { s.Eps = eps }),
			fitted("eps is {} times layer_norm_eps", spec.AtNorm, 0, decades(1, -7, 4), func(s *spec.Steps, factor float64) { s.Eps *= factor }),
		},
	},
	{
		ID: "norm-eps-outside-sqrt", Area: "Norm",
		Explanation: "PyTorch divides by sqrt(var + eps). Dividing by sqrt(var) + eps differs slightly on usual inputs, and widely on small ones.",
		Fix:         "Divide by sqrt(var + eps).",
		Forms: []*Form{fixed("the norm divides by sqrt(var) + eps", spec.AtNorm, 0, func(s *spec.Steps) {
			s.Spread = func(p *spec.Pass, variance *spec.Array, eps float64) *spec.Array {
				return p.Shift(p.Apply(spec.Sqrt, variance), eps)
			}
		})},
	},
	{
		ID: "norm-unbiased-variance", Area: "Norm",
		Explanation: "LayerNorm divides the squared deviations by n. Tensor.var and Tensor.std divide by n - 1 unless told otherwise.",
		Fix:         "Divide by n: in PyTorch, x.var(-1, unbiased=False).",
		Forms:       []*Form{fixed("the variance is divided by n - 1", spec.AtNorm, 0, func(s *spec.Steps) { s.Degrees = 1 }).faint(0)},
	},
	{
		ID: "norm-mean-kept", Area: "Norm", Choice: true,
		Explanation: "LayerNorm subtracts each token's mean, both in the result and in the variance. RMSNorm does not.",
		Fix:         "Compute (x - mean) / sqrt(mean((x - mean)^2) + eps) * weight + bias.",
		Forms: []*Form{
			fixed("the mean is not subtracted", spec.AtNorm, 0, func(s *spec.Steps) { s.Centre = spec.Identity }).unless(spec.Uncentred),
			fixed("the norm is RMSNorm, with no mean and no bias", spec.AtNorm, 0, func(s *spec.Steps) {
				s.Centre, s.Offset = spec.Identity, false
			}).unless(spec.Uncentred),
			fixed("the mean is subtracted for the variance only", spec.AtNorm, 0, func(s *spec.Steps) {
				s.Centre, s.Variance = spec.Identity, trueVariance
			}).unless(spec.Uncentred),
			fixed("the mean is subtracted for the variance only, and there is no bias", spec.AtNorm, 0, func(s *spec.Steps) {
				s.Centre, s.Variance, s.Offset = spec.Identity, trueVariance, false
			}).unless(spec.Uncentred),
			fixed("the mean is not subtracted for the variance", spec.AtNorm, 0, func(s *spec.Steps) {
				s.Variance = func(p *spec.Pass, x, _ *spec.Array) *spec.Array { return p.MeanSquare(x) }
			}).unless(spec.Uncentred),
		},
	},
	{
		ID: "norm-mean-subtracted", Area: "Norm",
		Explanation: "RMSNorm divides by the root mean square, and subtracts no mean. LayerNorm without a bias is another function.",
		Fix:         "Compute x / sqrt(mean(x^2) + eps) * weight.",
		Forms: []*Form{
			fixed("the mean is subtracted, as in LayerNorm", spec.AtNorm, spec.Uncentred, func(s *spec.Steps) { s.Centre = (*spec.Pass).Centre }),
			fixed("the norm divides by the standard deviation", spec.AtNorm, spec.Uncentred, func(s *spec.Steps) { s.Variance = trueVariance }),
		},
	},
	{
		ID: "norm-power", Area: "Norm",
		Explanation: "A norm divides by the square root of the mean square, so that its result has size 1 whatever its input's.",
		Fix:         "Divide by sqrt(var + eps), or multiply by rsqrt(var + eps).",
		Forms: []*Form{
			fitted("the norm divides by (var + eps) to the power {}", spec.AtNorm, 0, []float64{-1, -0.5, 0.25, 1, 2, 3}, func(s *spec.Steps, exponent float64) {
				s.Spread = func(p *spec.Pass, variance *spec.Array, eps float64) *spec.Array {
					return p.Apply(spec.Function{
						Value: func(x float64) float64 { return math.Pow(x, exponent) },
						Slope: func(x float64) float64 { return exponent * math.Pow(x, exponent-1) },
					}, p.Shift(variance, eps))
				}
			}),
			fixed("the squares are summed, and not averaged", spec.AtNorm, 0, func(s *spec.Steps) {
				s.Variance = func(p *spec.Pass, _, centred *spec.Array) *spec.Array { return p.Sum(p.Mul(centred, centred)) }
			}),
		},
	},
	{
		ID: "norm-gain-offset", Area: "Norm",
		Explanation: "Gemma's norms multiply by 1 + weight, and most others by the weight. Some converters add the 1 to the stored weights.",
		Fix:         "Add 1 to the weight, once, if norm_gain is offset.",
		Forms: []*Form{
			fixed("the norm multiplies by the weight, and not by 1 + weight", spec.AtNorm, spec.Offset, func(s *spec.Steps) { s.GainPlus = 0 }),
			fixed("the norm multiplies by 2 + weight", spec.AtNorm, spec.Offset, func(s *spec.Steps) { s.GainPlus = 2 }),
			fixed("the norm multiplies by 1 + weight", spec.AtNorm, 0, func(s *spec.Steps) { s.GainPlus = 1 }).unless(spec.Offset),
		},
	},
	{
		ID: "norm-affine-dropped", Area: "Norm",
		Explanation: "A norm ends by multiplying by its weight and adding its bias. They start as 1 and 0, so a test on fresh weights cannot see them missing.",
		Fix:         "Multiply the normalised value by the norm's weight, and add its bias.",
		Forms: []*Form{
			fixed("the norm's weight and bias are not applied", spec.AtNorm, 0, func(s *spec.Steps) { s.Gain, s.Offset = false, false }),
			fixed("the norm's weight is not applied", spec.AtNorm, 0, func(s *spec.Steps) { s.Gain = false }),
		},
	},
	{
		ID: "norm-one-pass-variance", Area: "Norm",
		Explanation: "mean(x^2) - mean(x)^2 subtracts two nearly equal numbers when the mean is large, and loses the variance to rounding.",
		Fix:         "Subtract the mean first and then average the squares, or use Welford's method.",
		Probe:       "The block is right until every norm's input has a large mean, and is then off by no more than this formula's own rounding.",
		Forms: []*Form{fixed("the variance cancels at a large mean, as mean(x^2) - mean(x)^2 does", spec.AtNorm, 0, func(s *spec.Steps) {
			variance := s.Variance
			s.Variance = func(p *spec.Pass, x, centred *spec.Array) *spec.Array {
				// Only the formula's rounding error is added, so that this goes with any other change.
				onePass := p.Sub(p.MeanSquare(x), p.MeanSquare(p.Mean(x)))
				return p.Add(variance(p, x, centred), p.Sub(onePass, trueVariance(p, x, nil)))
			}
		}).shownBy(ByNoise)},
	},
	{
		ID: "norms-swapped", Area: "Norm",
		Explanation: "norm1 belongs to self-attention, and the last norm to the feed-forward network; in a decoder, norm2 belongs to cross-attention. Fresh norms are all alike, which hides a mix-up.",
		Fix:         "Use the norms in the order of the sublayers.",
		Forms: []*Form{
			normOrder("norm1 and norm2 are exchanged", 0, 2, 1, 3),
			normOrder("norm2 and norm3 are exchanged", spec.Cross, 1, 3, 2),
			normOrder("norm1 and norm3 are exchanged", spec.Cross, 3, 2, 1),
			normOrder("the sublayers use norm2, norm3 and norm1, in that order", spec.Cross, 2, 3, 1),
			normOrder("the sublayers use norm3, norm1 and norm2, in that order", spec.Cross, 3, 1, 2),
			normOrder("norm1 is used in place of norm2", 0, 1, 1, 3),
			normOrder("norm2 is used in place of norm1", 0, 2, 2, 3),
			normOrder("norm2 is used in place of norm3", spec.Cross, 1, 2, 2),
			normOrder("norm1 is used in place of norm3", spec.Cross, 1, 2, 1),
			normOrder("norm1 is used for every sublayer", spec.Cross, 1, 1, 1),
		},
	},
	{
		ID: "final-norm-missing", Area: "Norm",
		Explanation: "A pre-norm stack never normalises its residual stream, so it needs one more norm after the last layer.",
		Fix:         "Apply the stack's norm (norm.weight, norm.bias) after the last layer.",
		Forms:       []*Form{fixed("the stack does not end in its norm", spec.AtFinalNorm, spec.Present, func(s *spec.Steps) { s.Finish = spec.Identity })},
	},
	{
		ID: "final-norm-extra", Area: "Norm",
		Explanation: "Without final_norm the output is that of the last layer, as it is.",
		Fix:         "Apply a norm after the last layer only when final_norm is true.",
		Forms: []*Form{
			{
				What: "the output is normalised once more", At: spec.AtFinalNorm, AddsSite: true,
				Change: func(s *spec.Steps, _ float64) { s.Finish = s.Finish.Then((*spec.Pass).PlainNorm) },
			},
			fixed("the last norm is applied again to the output", spec.AtFinalNorm, 0, func(s *spec.Steps) {
				s.Finish = s.Finish.Then((*spec.Pass).NormAgain)
			}),
		},
	},
	{
		ID: "norm-missing", Area: "Norm",
		Explanation: "What follows a norm is given the norm's result. It is easy to compute that and pass on the input instead, or to overlook a norm after a branch.",
		Fix:         "Apply the norm, and use its result.",
		Forms:       []*Form{fixed("the norm has no effect", spec.AtNorm, 0, func(s *spec.Steps) { s.Absent = true }).unless(spec.HeadsNormed)},
	},
}

var residuals = []*Family{
	{
		ID: "residual-from-normed", Area: "Residual",
		Explanation: "In a pre-norm sublayer the skip carries x as it was before the norm. Writing x = norm(x) first overwrites it.",
		Fix:         "Keep the input: x = x + f(norm(x)).",
		Forms: []*Form{{
			What: "the skip starts after the norm", At: spec.AtSublayer, Partner: otherNormOrder,
			Change: func(s *spec.Steps, _ float64) { s.Skip = func(_, normed *spec.Array) *spec.Array { return normed } },
		}},
	},
	{
		ID: "residual-dropped", Area: "Residual",
		Explanation: "Every sublayer adds its result to its input. Without the skip, a deep stack does not train.",
		Fix:         "Add the sublayer's input to its output.",
		Forms: []*Form{fixed("the sublayer's input is not added back", spec.AtSublayer, 0, func(s *spec.Steps) {
			s.Skip = func(x, _ *spec.Array) *spec.Array { return spec.Zeros(x.Shape...) }
		})},
	},
	{
		ID: "parallel-branches", Area: "Residual", Choice: true,
		Explanation: "In torch.nn's layer the feed-forward network reads the result of attention. In GPT-J, GPT-NeoX, Falcon and Phi both read the layer's input.",
		Fix:         "Compute x = x + attention(norm1(x)) first, and then x = x + ffn(norm2(x)).",
		Forms: []*Form{
			fixed("the branch reads the layer's input", spec.AtSublayer, spec.Later, func(s *spec.Steps) { s.Source = layerInput }).unless(spec.Beside),
			fixed("the branch reads the layer's input, through norm1", spec.AtSublayer, spec.Later, func(s *spec.Steps) { s.Source, s.Borrow = layerInput, 1 }).unless(spec.Beside),
		},
	},
	{
		ID: "sublayer-input", Area: "Residual",
		Explanation: "A branch reads the residual stream as the step before left it, and is added to that same stream. All these tensors have one shape, so a wrong variable raises no error.",
		Fix:         "Keep one variable for the stream, and update it after each step. With parallel, both branches are one step.",
		Forms: []*Form{
			source("the branch reads the result of the branch before, without its skip", spec.Later, func(s spec.Streams) *spec.Array { return s.Branch }),
			source("the branch reads the sum from before the norm", spec.Later, unnormedSum).unless(spec.Beside),
			source("the branches run one after the other, and not in parallel", spec.Beside, func(s spec.Streams) *spec.Array { return s.Sum }),
			fixed("the branch reads the layer's input, with no norm", spec.AtSublayer, spec.Beside, func(s *spec.Steps) { s.Unnormed = true }),
			base("the branch is added to the layer's input", layerInput),
			base("the branch is added to the result of the branch before", func(s spec.Streams) *spec.Array { return s.Branch }),
			base("the branch is added to the sum from before the norm", unnormedSum).unless(spec.Beside),
		},
	},
}

func layerInput(s spec.Streams) *spec.Array  { return s.Layer }
func unnormedSum(s spec.Streams) *spec.Array { return s.Unnormed }

func source(what string, needs spec.Trait, pick func(spec.Streams) *spec.Array) *Form {
	return fixed(what, spec.AtSublayer, needs, func(s *spec.Steps) { s.Source = pick })
}

func base(what string, pick func(spec.Streams) *spec.Array) *Form {
	return fixed(what, spec.AtSublayer, spec.Later, func(s *spec.Steps) { s.Base = pick })
}

func trueVariance(p *spec.Pass, x, _ *spec.Array) *spec.Array { return p.MeanSquare(p.Centre(x)) }

func normOrder(what string, needs spec.Trait, order ...int) *Form {
	firstWrong := 1
	for order[firstWrong-1] == firstWrong {
		firstWrong++
	}
	return &Form{
		What: what, At: spec.AtLayer, Needs: needs, Stage: func(spec.Site) string { return fmt.Sprint("norm", firstWrong) },
		Change: func(s *spec.Steps, _ float64) { s.NormOrder = [3]int(order) },
	}
}

// numberedAs returns the Stage that names a sublayer's own norm or dropout.
func numberedAs(module string) func(spec.Site) string {
	return func(site spec.Site) string { return module + strings.TrimPrefix(site.Name, "residual") }
}
