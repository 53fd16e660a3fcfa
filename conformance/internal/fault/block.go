package fault

import (
	"math"

	"github.com/torchparity/torchparity/conformance/internal/spec"
)

var feedForward = []*Family{
	{
		ID: "gelu-tanh", Area: "Feed-forward", Choice: true,
		Explanation: "PyTorch's GELU is x·Φ(x), computed with erf. GPT-2 and many ports use a tanh approximation, which is off by up to 5e-4.",
		Fix:         "Use 0.5·x·(1 + erf(x/√2)), unless the weights were trained with the approximation.",
		Forms: []*Form{
			activation("GELU is the tanh approximation", spec.Smooth, spec.TanhGELU).faint(0),
			fitted("GELU is the tanh approximation, with {} for sqrt(2/π)", spec.AtActivation, spec.Smooth, []float64{0.797, 0.7979, 0.8}, func(s *spec.Steps, factor float64) {
				s.Activation = spec.TanhGate(factor)
			}),
		},
	},
	{
		ID: "gelu-sigmoid", Area: "Feed-forward", Choice: true,
		Explanation: "x·sigmoid(1.702x), the QuickGELU of CLIP, is off from GELU by up to 0.02.",
		Fix:         "Use 0.5·x·(1 + erf(x/√2)), unless the weights were trained with the approximation.",
		Forms: []*Form{fitted("GELU is x·sigmoid({}x)", spec.AtActivation, spec.Smooth, []float64{1.5, 1.702, 1.9}, func(s *spec.Steps, steepness float64) {
			s.Activation = spec.Gated(spec.Sigmoid(steepness))
		}).faint(1.702)},
	},
	{
		ID: "activation-swapped", Area: "Feed-forward",
		Explanation: "The configuration says which activation to use. PyTorch's default is ReLU, and most recent models use GELU.",
		Fix:         "Follow the activation setting.",
		Forms: []*Form{
			activation("the activation is ReLU", 0, spec.ReLU),
			activation("the activation is GELU", 0, spec.GELU).faint(0),
			activation("the activation is GELU's tanh approximation", 0, spec.TanhGELU).unless(spec.Smooth),
			activation("the activation is SiLU", 0, spec.SiLU),
			activation("the activation is squared ReLU", 0, spec.SquaredReLU),
		},
	},
}

// The families of faults in a whole block that only probes show.
var (
	ReducedPrecision = &Family{
		ID: "reduced-precision", Area: "Whole block",
		Explanation: "A run is only as exact as its least exact step. In float64, one cast, buffer or constant in float32 costs nine digits. In float32, one in half precision costs four or five.",
		Fix:         "Keep every weight, intermediate and constant in the case's dtype, or skip the float64 cases. If the block is meant to compute in half precision, set dtype to bfloat16 or float16.",
		Probe:       "Inputs and weights move in three tiny equal steps, and the output moves in uneven steps of the coarser precision's size.",
		Forms: []*Form{
			scale("the attention scale is a float32", func(d spec.Dims) float64 { return float64(float32(power(d.Width, -0.5))) }),
			scale("the attention scale is 1 over a float32", func(d spec.Dims) float64 { return 1 / float64(float32(math.Sqrt(float64(d.Width)))) }),
			fixed("eps is a float32", spec.AtNorm, 0, func(s *spec.Steps) { s.Eps = float64(float32(s.Eps)) }),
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
			fixed("the batch and time axes are exchanged", spec.AtLayout, 0, func(s *spec.Steps) { s.BatchFirst = !s.BatchFirst }),
			fixed("the output is left batch first", spec.AtLayout, 0, func(s *spec.Steps) { s.Leave = spec.Identity }),
			fixed("the layout is changed by a reshape with no transpose", spec.AtLayout, 0, func(s *spec.Steps) {
				s.Enter, s.Leave = exchangeByReshape, exchangeByReshape
			}),
		},
	},
	ReducedPrecision,
	StateLeak,
}

func activation(what string, needs spec.Trait, f spec.Function) *Form {
	return fixed(what, spec.AtActivation, needs, func(s *spec.Steps) { s.Activation = f })
}

func exchangeByReshape(p *spec.Pass, x *spec.Array) *spec.Array {
	return p.Reshape(x, x.Shape[1], x.Shape[0], x.Shape[2])
}
