package fault

import (
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/spec"
)

var variants = []*Family{
	{
		ID: "gqa-head-order", Area: "Variants",
		Explanation: "Neighbouring query heads share a key and value head. Tiling the key heads, as Tensor.repeat does, pairs them up differently.",
		Fix:         "Give query head h the key and value head h / (nhead / num_kv_heads): repeat_interleave.",
		Forms: []*Form{fixed("query head h uses key head h mod num_kv_heads", spec.AtAttention, spec.Grouped, func(s *spec.Steps) {
			s.KeyHead = func(head, _, keyHeads int) int { return head % keyHeads }
		})},
	},
	{
		ID: "swiglu-swapped", Area: "Variants",
		Explanation: "The activation acts on linear_gate (gate_proj, w1), and linear1 (up_proj, w3) is left linear. The two have the same shape.",
		Fix:         "Compute linear2(activation(linear_gate(x)) * linear1(x)).",
		Forms: []*Form{fixed("the activation is applied to linear1, and not to linear_gate", spec.AtActivation, 0, func(s *spec.Steps) {
			s.Gate = func(gate, hidden *spec.Array) (*spec.Array, *spec.Array) { return hidden, gate }
		})},
	},
	{
		ID: "moe-not-renormalised", Area: "Variants", Choice: true,
		Explanation: "The chosen experts' softmax shares are divided by their sum, as in Mixtral, so that they add up to 1.",
		Fix:         "Divide the top-k shares by their sum.",
		Forms:       []*Form{fixed("the chosen experts' shares do not add up to 1", spec.AtRouter, 0, func(s *spec.Steps) { s.Renormalise = false }).unless(spec.Plain)},
	},
	{
		ID: "routing", Area: "Variants",
		Explanation: "A token goes to the experts_per_token experts with the largest logits. Their shares come from a softmax over all experts, and routing says whether they are rescaled.",
		Fix:         "Take the softmax of all the router's logits, keep the top experts_per_token, and rescale them unless routing is plain.",
		Forms: []*Form{
			fixed("the chosen experts' shares are rescaled to add up to 1", spec.AtRouter, spec.Plain, func(s *spec.Steps) { s.Renormalise = true }),
			shares("the shares are sigmoids of the logits", func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Apply(spec.Sigmoid(1), x) }),
			shares("the shares are the logits, with no softmax", spec.Identity),
			shares("the chosen experts have equal shares", func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Softmax(p.Scale(x, 0)) }),
			shares("the softmax is taken twice", func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Softmax(p.Softmax(x)) }),
			fitted("a token goes to {} of the experts", spec.AtRouter, 0, doublings(1, 64), func(s *spec.Steps, count float64) {
				s.PerToken = int(count)
			}).whole(),
		},
	},
	{
		ID: "qk-norm", Area: "Variants",
		Explanation: "QK-norm normalises the queries and the keys, each with its own weight, after their projections and before RoPE.",
		Fix:         "Apply q_norm and k_norm first, and RoPE to their results.",
		Forms: []*Form{
			fixed("QK-norm is left out", spec.AtProjection, spec.HeadsNormed, func(s *spec.Steps) { s.HeadNorm = nil }),
			fixed("QK-norm comes after RoPE", spec.AtProjection, spec.HeadsNormed|spec.Rotary, func(s *spec.Steps) { s.NormLast = true }),
			fixed("the statistics are taken over each head, and not over the whole width", spec.AtNorm, spec.HeadsNormed, func(s *spec.Steps) {
				centre := s.Centre
				s.Centre = func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Reshape(centre(p, byHead(p, x)), x.Shape...) }
				s.Variance = func(p *spec.Pass, _, centred *spec.Array) *spec.Array {
					heads := byHead(p, centred)
					return p.Reshape(p.Add(p.Zeros(heads.Shape...), p.MeanSquare(heads)), centred.Shape...)
				}
			}),
			fixed("q_norm and k_norm are mixed up", spec.AtProjection, spec.HeadsNormed, func(s *spec.Steps) {
				other := *s.HeadNorm
				other.Path = strings.NewReplacer("q_norm", "k_norm", "k_norm", "q_norm").Replace(other.Path)
				s.HeadNorm = &other
			}),
		},
	},
	{
		ID: "soft-cap", Area: "Variants",
		Explanation: "A cap turns x into cap·tanh(x/cap). It acts on the scaled scores before any mask, or on the logits. Small values hardly show it, and fused attention kernels often have none.",
		Fix:         "Apply score_cap and logit_cap where the configuration has them, and no cap where it has not.",
		Forms: slices.Concat(capForms("scores", spec.AtAttention), capForms("logits", spec.AtHead), []*Form{
			fixed("the scores are capped before they are scaled", spec.AtAttention, spec.Capped, func(s *spec.Steps) { s.CapAt = -1 }),
			fixed("the scores are capped after the mask, which lets hidden keys back in", spec.AtAttention, spec.Capped, func(s *spec.Steps) { s.CapAt = 1 }),
		}),
	},
	{
		ID: "embedding-scale", Area: "Variants",
		Explanation: "With scale_embeddings the tokens' rows, and not the positions', are multiplied by sqrt(d_model). With head_scale the head's input is multiplied too.",
		Fix:         "Follow scale_embeddings and head_scale.",
		Forms: []*Form{
			factor("the token embeddings are not scaled", spec.AtEmbedding, spec.Scaled, 0),
			factor("the token embeddings are multiplied by sqrt(d_model)", spec.AtEmbedding, 0, 0.5).unless(spec.Scaled),
			factor("the token embeddings are multiplied by d_model", spec.AtEmbedding, 0, 1),
			factor("the token embeddings are divided by sqrt(d_model)", spec.AtEmbedding, 0, -0.5),
			fixed("the positions are scaled along with the tokens", spec.AtEmbedding, spec.Scaled, func(s *spec.Steps) { s.FactorLast = true }),
			factor("the head's input is not scaled", spec.AtHead, spec.Scaled, 0),
			factor("the head's input is multiplied by sqrt(d_model)", spec.AtHead, 0, 0.5),
			factor("the head's input is divided by sqrt(d_model)", spec.AtHead, 0, -0.5),
			fittedFactor("the token embeddings are multiplied by {}", spec.AtEmbedding),
			fittedFactor("the head's input is multiplied by {}", spec.AtHead),
		},
	},
	{
		ID: "cache-mask-offset", Area: "Variants",
		Explanation: "With n tokens cached, query i of a chunk sees keys 0 to n + i. A mask built for the chunk alone, as is_causal=True builds it, leaves out n.",
		Fix:         "Offset the causal mask by the number of cached tokens.",
		Forms: []*Form{
			lastVisible("the causal mask starts again with each chunk", func(index int, c spec.Chunk) int { return index - c.Start }),
			lastVisible("the causal mask starts again with each chunk of more than one token", func(index int, c spec.Chunk) int {
				if c.End-c.Start == 1 {
					return index
				}
				return index - c.Start
			}),
			lastVisible("there is no causal mask once tokens are cached", afterFirst(func(_ int, c spec.Chunk) int { return c.End })),
			lastVisible("the causal mask is one too late once tokens are cached", afterFirst(func(index int, _ spec.Chunk) int { return index + 1 })),
			lastVisible("the causal mask is one too early once tokens are cached", afterFirst(func(index int, _ spec.Chunk) int { return index - 1 })),
		},
	},
	{
		ID: "cache-position-offset", Area: "Variants",
		Explanation: "A token's position counts the cached tokens too, for RoPE and for position embeddings.",
		Fix:         "Start each chunk's positions at the number of cached tokens.",
		Forms: []*Form{
			position("positions start again at 0 with each chunk", func(index int, c spec.Chunk) int { return index - c.Start }),
			position("positions are one too low once tokens are cached", afterFirst(func(index int, _ spec.Chunk) int { return index - 1 })),
			position("positions are one too high once tokens are cached", afterFirst(func(index int, _ spec.Chunk) int { return index + 1 })),
			position("the cached tokens are counted twice", func(index int, c spec.Chunk) int { return index + c.Start }),
			position("every token of a later chunk has the chunk's first position", afterFirst(func(_ int, c spec.Chunk) int { return c.Start })),
			position("positions start after the chunk itself", func(index int, c spec.Chunk) int { return index - c.Start + c.End }),
		},
	},
}

func byHead(p *spec.Pass, x *spec.Array) *spec.Array {
	return p.Reshape(x, len(x.Data)/p.Attention.HeadWidth, p.Attention.HeadWidth)
}

func shares(what string, of spec.Transform) *Form {
	return fixed(what, spec.AtRouter, 0, func(s *spec.Steps) { s.Shares = of })
}

func capForms(values string, at spec.Kind) []*Form {
	capping := func(what string, by func(limit float64) spec.Function) *Form {
		return fixed(what, at, spec.Capped, func(s *spec.Steps) { s.Capping = by })
	}
	return []*Form{
		fixed("the "+values+" are not capped", at, spec.Capped, func(s *spec.Steps) { s.Cap = 0 }),
		capping("the "+values+" become tanh(x/cap)", func(limit float64) spec.Function { return spec.Stretched(spec.Tanh, limit, 1) }),
		capping("the "+values+" become cap·tanh(x)", func(limit float64) spec.Function { return spec.Stretched(spec.Tanh, 1, limit) }),
		capping("the "+values+" are clamped to the cap", func(limit float64) spec.Function {
			return spec.Function{
				Value: func(x float64) float64 { return max(-limit, min(limit, x)) },
				Slope: func(x float64) float64 { return spec.ReLU.Slope(limit - math.Abs(x)) },
			}
		}),
		fitted("the "+values+" are capped at {}", at, 0, decades(1, 0, 3), func(s *spec.Steps, limit float64) { s.Cap = limit }).fades(),
	}
}

// factor multiplies by a power of d_model.
func factor(what string, at spec.Kind, needs spec.Trait, exponent float64) *Form {
	return fixed(what, at, needs, func(s *spec.Steps) { s.Factor = func(width int) float64 { return power(width, exponent) } })
}

func fittedFactor(what string, at spec.Kind) *Form {
	return fitted(what, at, 0, decades(1, -3, 2), func(s *spec.Steps, value float64) {
		s.Factor = func(int) float64 { return value }
	})
}

type chunkStep = func(index int, c spec.Chunk) int

func afterFirst(step chunkStep) chunkStep {
	return func(index int, c spec.Chunk) int {
		if c.Start == 0 {
			return index
		}
		return step(index, c)
	}
}

func lastVisible(what string, step chunkStep) *Form {
	return fixed(what, spec.AtCacheMask, 0, func(s *spec.Steps) { s.LastVisible = step })
}

func position(what string, step chunkStep) *Form {
	return fixed(what, spec.AtCachePosition, 0, func(s *spec.Steps) { s.Position = step })
}
