package fault

import (
	"fmt"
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
			{
				What: "eps is {}", At: spec.AtNorm, Guesses: slices.Concat([]float64{0}, decades(1, -12, 0)),
				Change: func(s *spec.Steps, eps float64) { s.Eps = eps },
			},
			{
				What: "eps is {} times layer_norm_eps", At: spec.AtNorm, Guesses: decades(1, -7, 4),
				Change: func(s *spec.Steps, factor float64) { s.Eps *= factor },
			},
		},
	},
	{
		ID: "norm-eps-outside-sqrt", Area: "Norm",
		Explanation: "PyTorch divides by sqrt(var + eps). Dividing by sqrt(var) + eps differs slightly on usual inputs, and widely on small ones.",
		Fix:         "Divide by sqrt(var + eps).",
		Forms: []*Form{{
			What: "the norm divides by sqrt(var) + eps", At: spec.AtNorm,
			Change: func(s *spec.Steps, _ float64) {
				s.Spread = func(p *spec.Pass, variance *spec.Array, eps float64) *spec.Array {
					return p.Shift(p.Apply(spec.Sqrt, variance), eps)
				}
			},
		}},
	},
	{
		ID: "norm-unbiased-variance", Area: "Norm",
		Explanation: "LayerNorm divides the squared deviations by n. Tensor.var and Tensor.std divide by n - 1 unless told otherwise.",
		Fix:         "Divide by n: in PyTorch, x.var(-1, unbiased=False).",
		Forms: []*Form{{
			What: "the variance is divided by n - 1", At: spec.AtNorm,
			Change: func(s *spec.Steps, _ float64) { s.Degrees = 1 },
		}},
	},
	{
		ID: "norm-mean-kept", Area: "Norm", Choice: true,
		Explanation: "LayerNorm subtracts each token's mean, both in the result and in the variance. RMSNorm does not.",
		Fix:         "Compute (x - mean) / sqrt(mean((x - mean)^2) + eps) * weight + bias.",
		Forms: []*Form{
			{What: "the mean is not subtracted", At: spec.AtNorm, Change: func(s *spec.Steps, _ float64) { s.Centre = spec.Identity }},
			{
				What: "the norm is RMSNorm, with no mean and no bias", At: spec.AtNorm,
				Change: func(s *spec.Steps, _ float64) { s.Centre, s.Offset = spec.Identity, false },
			},
			{
				What: "the mean is subtracted for the variance only", At: spec.AtNorm,
				Change: func(s *spec.Steps, _ float64) { s.Centre, s.Variance = spec.Identity, trueVariance },
			},
			{
				What: "the mean is subtracted for the variance only, and there is no bias", At: spec.AtNorm,
				Change: func(s *spec.Steps, _ float64) { s.Centre, s.Variance, s.Offset = spec.Identity, trueVariance, false },
			},
			{
				What: "the mean is not subtracted for the variance", At: spec.AtNorm,
				Change: func(s *spec.Steps, _ float64) {
					s.Variance = func(p *spec.Pass, x, _ *spec.Array) *spec.Array { return p.MeanSquare(x) }
				},
			},
		},
	},
	{
		ID: "norm-affine-dropped", Area: "Norm",
		Explanation: "A norm ends by multiplying by its weight and adding its bias. They start as 1 and 0, so a test on fresh weights cannot see them missing.",
		Fix:         "Multiply the normalised value by the norm's weight, and add its bias.",
		Forms: []*Form{
			{What: "the norm's weight and bias are not applied", At: spec.AtNorm, Change: func(s *spec.Steps, _ float64) { s.Gain, s.Offset = false, false }},
			{What: "the norm's weight is not applied", At: spec.AtNorm, Change: func(s *spec.Steps, _ float64) { s.Gain = false }},
		},
	},
	{
		ID: "norm-one-pass-variance", Area: "Norm",
		Explanation: "mean(x^2) - mean(x)^2 subtracts two nearly equal numbers when the mean is large, and loses the variance to rounding.",
		Fix:         "Subtract the mean first and then average the squares, or use Welford's method.",
		Probe:       "The block is right until every norm's input has a large mean, and is then off by no more than this formula's own rounding.",
		Forms: []*Form{{
			What: "the variance cancels at a large mean, as mean(x^2) - mean(x)^2 does", At: spec.AtNorm, Sign: ByNoise,
			Change: func(s *spec.Steps, _ float64) {
				variance := s.Variance
				s.Variance = func(p *spec.Pass, x, centred *spec.Array) *spec.Array {
					// Only the formula's rounding error is added, so that this goes with any other change.
					onePass := p.Sub(p.MeanSquare(x), p.MeanSquare(p.Mean(x)))
					return p.Add(variance(p, x, centred), p.Sub(onePass, trueVariance(p, x, nil)))
				}
			},
		}},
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
		Forms: []*Form{{
			What: "the stack does not end in its norm", At: spec.AtFinalNorm, Needs: spec.Present,
			Change: func(s *spec.Steps, _ float64) { s.Finish = spec.Identity },
		}},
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
			{
				What: "the last norm is applied again to the output", At: spec.AtFinalNorm,
				Change: func(s *spec.Steps, _ float64) { s.Finish = s.Finish.Then((*spec.Pass).NormAgain) },
			},
		},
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
		Forms: []*Form{{
			What: "the sublayer's input is not added back", At: spec.AtSublayer,
			Change: func(s *spec.Steps, _ float64) {
				s.Skip = func(x, _ *spec.Array) *spec.Array { return spec.Zeros(x.Shape...) }
			},
		}},
	},
}

func trueVariance(p *spec.Pass, x, _ *spec.Array) *spec.Array { return p.MeanSquare(p.Centre(x)) }

func normOrder(what string, needs spec.Trait, order ...int) *Form {
	firstWrong := 1
	for order[firstWrong-1] == firstWrong {
		firstWrong++
	}
	return &Form{
		What: what, At: spec.AtLayer, Needs: needs, Stage: at(fmt.Sprint("norm", firstWrong)),
		Change: func(s *spec.Steps, _ float64) { s.NormOrder = [3]int(order) },
	}
}

// numberedAs returns the Stage that names a sublayer's own norm or dropout.
func numberedAs(module string) func(spec.Site) string {
	return func(site spec.Site) string { return module + strings.TrimPrefix(site.Name, "residual") }
}
