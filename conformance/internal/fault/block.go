package fault

import (
	"math"
	"strconv"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
)

var feedForward = []*Family{
	{
		ID: "gelu-tanh", Area: "Feed-forward", Choice: true,
		Explanation: "PyTorch's GELU is x·Φ(x), computed with erf. GPT-2 and many ports use a tanh approximation, which is off by up to 5e-4.",
		Fix:         "Use 0.5·x·(1 + erf(x/√2)), unless the weights were trained with the approximation.",
		Forms: []*Form{
			activation("GELU is the tanh approximation", spec.Smooth, spec.TanhGELU),
			{
				What: "GELU is the tanh approximation, with {} for sqrt(2/π)", At: spec.AtActivation, Needs: spec.Smooth,
				Guesses: []float64{0.797, 0.7979, 0.8},
				Change:  func(s *spec.Steps, factor float64) { s.Activation = spec.TanhGate(factor) },
			},
		},
	},
	{
		ID: "gelu-sigmoid", Area: "Feed-forward", Choice: true,
		Explanation: "x·sigmoid(1.702x), the QuickGELU of CLIP, is off from GELU by up to 0.02.",
		Fix:         "Use 0.5·x·(1 + erf(x/√2)), unless the weights were trained with the approximation.",
		Forms: []*Form{{
			What: "GELU is x·sigmoid({}x)", At: spec.AtActivation, Needs: spec.Smooth, Guesses: []float64{1.5, 1.702, 1.9},
			Change: func(s *spec.Steps, steepness float64) { s.Activation = spec.Gated(spec.Sigmoid(steepness)) },
		}},
	},
	{
		ID: "activation-swapped", Area: "Feed-forward",
		Explanation: "The configuration says which activation to use. PyTorch's default is ReLU, and most recent models use GELU.",
		Fix:         "Follow the activation setting.",
		Forms: []*Form{
			setting("activation", "relu", activation("the activation is ReLU", 0, spec.ReLU)),
			setting("activation", "gelu", activation("the activation is GELU", 0, spec.GELU)),
		},
	},
}

// DropoutInEval is the family of dropout that is never switched off.
var DropoutInEval = &Family{
	ID: "dropout-in-eval", Area: "Dropout",
	Explanation: "In eval mode dropout does nothing. F.dropout and scaled_dot_product_attention do not know the module's mode.",
	Fix:         "Drop only in training: pass training=self.training, or dropout_p=0 in eval.",
	Probe:       "Identical examples in one batch, or identical calls, give different results with dropout above 0 and the same with 0.",
}

var dropout = []*Family{
	DropoutInEval,
	{
		ID: "dropout-unscaled", Area: "Dropout",
		Explanation: "Training multiplies what is kept by 1/(1 - p), so that eval needs no scaling.",
		Fix:         "Divide the kept values by 1 - p in training, and do nothing in eval.",
		Forms: []*Form{
			dropping("kept values are not divided by 1 - p", 0, spec.Eval, (*spec.Pass).Mul),
			dropping("values are multiplied by 1 - p in eval", spec.Eval, 0, func(p *spec.Pass, x, _ *spec.Array) *spec.Array {
				return p.Scale(x, 1-p.Config.Dropout)
			}),
		},
	},
	{
		ID: "dropout-on-residual", Area: "Dropout",
		Explanation: "Dropout acts on the branch alone: x + dropout(f(x)). Dropping the skip too erases part of the residual stream in every layer.",
		Fix:         "Apply dropout before the residual add.",
		Forms: []*Form{
			joining("dropout is applied after the residual add", func(p *spec.Pass, skip, branch *spec.Array, drop spec.Transform) *spec.Array {
				return drop(p, p.Add(skip, branch))
			}),
			joining("dropout is applied to the skip instead of the branch", func(p *spec.Pass, skip, branch *spec.Array, drop spec.Transform) *spec.Array {
				return p.Add(drop(p, skip), branch)
			}),
		},
	},
	{
		ID: "dropout-site-missing", Area: "Dropout",
		Explanation: "PyTorch drops the attention weights, the feed-forward network's hidden layer, and each sublayer's output.",
		Fix:         "Apply dropout at each site named.",
		Forms:       []*Form{dropping("dropout is not applied", 0, spec.Eval, func(_ *spec.Pass, x, _ *spec.Array) *spec.Array { return x })},
	},
}

// The families of faults in a whole block that only probes show.
var (
	ReducedPrecision = &Family{
		ID: "reduced-precision", Area: "Whole block",
		Explanation: "A float64 run is only as exact as its least exact step. One cast, buffer or constant in float32 costs nine digits.",
		Fix:         "Keep every weight, intermediate and constant in the case's dtype, or skip the float64 cases.",
		Probe:       "Inputs and weights move in two equal steps of 1e-8, and the output moves in uneven steps of float32's size.",
		Forms: []*Form{
			scale("the attention scale is a float32", func(d spec.Dims) float64 { return float64(float32(power(d.Width, -0.5))) }),
			scale("the attention scale is 1 over a float32", func(d spec.Dims) float64 { return 1 / float64(float32(math.Sqrt(float64(d.Width)))) }),
			{What: "eps is a float32", At: spec.AtNorm, Change: func(s *spec.Steps, _ float64) { s.Eps = float64(float32(s.Eps)) }},
		},
	}
	StateLeak = &Family{
		ID: "state-leak", Area: "Whole block",
		Explanation: "A forward pass depends only on its weights and inputs. Something here outlives a call: a cache, a mask, or a buffer that is not cleared.",
		Fix:         "Clear or rebuild every buffer and cache at the start of each call.",
		Probe:       "One case, sent again after other cases or first in a new run, gets another answer.",
	}
)

var wholeBlock = []*Family{
	{
		ID: "batch-layout", Area: "Whole block",
		Explanation: "Inputs are (batch, length, features) with batch_first, and (length, batch, features) without, which is PyTorch's default. With the two exchanged, tokens attend across examples.",
		Fix:         "Follow batch_first, for the output too.",
		Probe:       "Where batch and length are equal the mix-up is reproduced, and that explains the errors where they are not.",
		Forms: []*Form{
			{
				What: "the batch and time axes are exchanged", At: spec.AtLayout,
				Change: func(s *spec.Steps, _ float64) { s.BatchFirst = !s.BatchFirst },
			},
			{What: "the output is left batch first", At: spec.AtLayout, Change: func(s *spec.Steps, _ float64) { s.Leave = spec.Identity }},
			{
				What: "the layout is changed by a reshape with no transpose", At: spec.AtLayout,
				Change: func(s *spec.Steps, _ float64) { s.Enter, s.Leave = exchangeByReshape, exchangeByReshape },
			},
		},
	},
	ReducedPrecision,
	StateLeak,
}

// Settings returns the forms that are not faults in a PyTorch class, which may have any number of heads
// and may hide the future by itself. They belong to a family with no id.
func Settings(c suite.Config) []*Form {
	forms := []*Form{setting("causal", "", ownMask("the block hides the future by itself", 0, spec.Cross, hideFuture))}
	for heads := 1; heads <= c.DModel && c.NumKVHeads == 0 && c.HeadDim == 0; heads++ {
		if c.DModel%heads == 0 && heads != c.NHead {
			forms = append(forms, &Form{
				What: "nhead is " + strconv.Itoa(heads), At: spec.AtAttention, Setting: "nhead", To: strconv.Itoa(heads),
				Change: func(s *spec.Steps, _ float64) { s.Heads = heads },
			})
		}
	}
	family := &Family{}
	for i, form := range forms {
		form.Family, form.rank = family, len(Forms)+i
	}
	return forms
}

func setting(key, to string, form *Form) *Form {
	form.Setting, form.To = key, to
	return form
}

func activation(what string, needs spec.Trait, f spec.Function) *Form {
	return &Form{What: what, At: spec.AtActivation, Needs: needs, Change: func(s *spec.Steps, _ float64) { s.Activation = f }}
}

func dropping(what string, needs, never spec.Trait, drop func(p *spec.Pass, x, keep *spec.Array) *spec.Array) *Form {
	return &Form{What: what, At: spec.AtDropout, Needs: needs, Never: never, Change: func(s *spec.Steps, _ float64) { s.Drop = drop }}
}

func joining(what string, join func(p *spec.Pass, skip, branch *spec.Array, drop spec.Transform) *spec.Array) *Form {
	return &Form{What: what, At: spec.AtSublayer, Stage: numberedAs("dropout"), Change: func(s *spec.Steps, _ float64) { s.Join = join }}
}

func exchangeByReshape(p *spec.Pass, x *spec.Array) *spec.Array {
	return p.Reshape(x, x.Shape[1], x.Shape[0], x.Shape[2])
}
