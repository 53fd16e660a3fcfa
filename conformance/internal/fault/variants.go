package fault

import (
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/goblock/arch"
)

var variants = []*Family{
	{
		ID: "rope-pairing", Area: "Variants",
		Explanation: "RoPE turns pairs of features: i with i + width/2 (halves, as in Hugging Face's Llama) or 2i with 2i + 1 (neighbours, as in Meta's). Weights fit only one.",
		Fix:         "Pair the features as the rope setting says.",
		Forms: []*Form{{
			What: "RoPE pairs the features the other way", At: spec.AtProjection, Needs: spec.Rotary,
			Change: func(s *spec.Steps, _ float64) {
				s.Rotary.Pairing = map[arch.RoPE]arch.RoPE{arch.Halves: arch.Neighbours, arch.Neighbours: arch.Halves}[s.Rotary.Pairing]
			},
		}},
	},
	{
		ID: "rope-base", Area: "Variants",
		Explanation: "Pair i turns by position × base^(-2i/width). Models differ in their base, and the error grows with the position.",
		Fix:         "Use rope_base from the configuration (10000 if it is absent).",
		Forms: []*Form{
			{
				What: "RoPE's base is {}", At: spec.AtProjection, Needs: spec.Rotary, Guesses: decades(1, 0, 8),
				Change: func(s *spec.Steps, base float64) { s.Rotary.Base = base },
			},
			{
				What: "RoPE's base is {} times rope_base", At: spec.AtProjection, Needs: spec.Rotary, Guesses: decades(1, -3, 3),
				Change: func(s *spec.Steps, factor float64) { s.Rotary.Base *= factor },
			},
		},
	},
	{
		ID: "gqa-head-order", Area: "Variants",
		Explanation: "Neighbouring query heads share a key and value head. Tiling the key heads, as Tensor.repeat does, pairs them up differently.",
		Fix:         "Give query head h the key and value head h / (nhead / num_kv_heads): repeat_interleave.",
		Forms: []*Form{{
			What: "query head h uses key head h mod num_kv_heads", At: spec.AtAttention, Needs: spec.Grouped,
			Change: func(s *spec.Steps, _ float64) { s.KeyHead = func(head, _, keyHeads int) int { return head % keyHeads } },
		}},
	},
	{
		ID: "swiglu-swapped", Area: "Variants",
		Explanation: "SiLU acts on linear_gate (gate_proj, w1), and linear1 (up_proj, w3) is left linear. The two have the same shape.",
		Fix:         "Compute linear2(silu(linear_gate(x)) * linear1(x)).",
		Forms: []*Form{{
			What: "SiLU is applied to linear1, and not to linear_gate", At: spec.AtActivation,
			Change: func(s *spec.Steps, _ float64) {
				s.Gate = func(gate, hidden *spec.Array) (*spec.Array, *spec.Array) { return hidden, gate }
			},
		}},
	},
	{
		ID: "moe-not-renormalised", Area: "Variants", Choice: true,
		Explanation: "The chosen experts' softmax shares are divided by their sum, as in Mixtral, so that they add up to 1.",
		Fix:         "Divide the top-k shares by their sum.",
		Forms: []*Form{{
			What: "the chosen experts' shares do not add up to 1", At: spec.AtRouter,
			Change: func(s *spec.Steps, _ float64) { s.Renormalise = false },
		}},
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
			position("positions start after the chunk itself", func(index int, c spec.Chunk) int { return index - c.Start + c.End }),
		},
	},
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
	return &Form{What: what, At: spec.AtCacheMask, Change: func(s *spec.Steps, _ float64) { s.LastVisible = step }}
}

func position(what string, step chunkStep) *Form {
	return &Form{What: what, At: spec.AtCachePosition, Change: func(s *spec.Steps, _ float64) { s.Position = step }}
}
