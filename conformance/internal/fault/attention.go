package fault

import (
	"fmt"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

var attention = []*Family{
	{
		ID: "attention-scale", Area: "Attention",
		Explanation: "Scores are multiplied by 1/sqrt(head width), where the head width is d_model / nhead. Another scale makes attention too sharp or too flat.",
		Fix:         "Multiply the scores, once, by 1/sqrt(head width), or by attention_scale if that is given.",
		Forms: []*Form{
			scale("the scores are not scaled (scale 1)", func(spec.Dims) float64 { return 1 }).onPurpose(),
			scale("the scale is 1/sqrt(d_model)", func(d spec.Dims) float64 { return power(d.Heads*d.Width, -0.5) }),
			scale("the scale is 1/head width", func(d spec.Dims) float64 { return power(d.Width, -1) }),
			scale("the scale is sqrt(head width)", func(d spec.Dims) float64 { return power(d.Width, 0.5) }),
			scale("the scale is 1/sqrt(nhead)", func(d spec.Dims) float64 { return power(d.Heads, -0.5) }),
			scale("the scale is 1/d_model", func(d spec.Dims) float64 { return power(d.Heads*d.Width, -1) }),
			scale("the scale is 1/sqrt(number of keys)", func(d spec.Dims) float64 { return power(d.Keys, -0.5) }),
			scale("the scale is 1/sqrt(number of queries)", func(d spec.Dims) float64 { return power(d.Queries, -0.5) }),
			scale("the scale is 1/sqrt(head width), and not attention_scale", func(d spec.Dims) float64 { return power(d.Width, -0.5) }).only(spec.Scaled),
			fittedScale("the scale is {}/sqrt(head width)", decades(1, -3, 2), func(d spec.Dims, v float64) float64 { return v * power(d.Width, -0.5) }).faint(1.05),
			fittedScale("the scale is {}", decades(1, -4, 2), func(_ spec.Dims, v float64) float64 { return v }),
			fittedScale("the scale is the head width to the power {}", []float64{-2.5, -0.75, -0.25, 0.25, 1.5},
				func(d spec.Dims, v float64) float64 { return power(d.Width, v) }),
			fittedScale("the scale is 1/sqrt(head width + {})", []float64{-0.5, 1e-6, 1, 10},
				func(d spec.Dims, v float64) float64 { return 1 / math.Sqrt(float64(d.Width)+v) }),
		},
	},
	{
		ID: "softmax-axis", Area: "Attention",
		Explanation: "Each query's weights sum to 1 over the keys. Scores are square in self-attention, so the wrong axis raises no error.",
		Fix:         "Take the softmax over the last axis of (batch, heads, queries, keys).",
		Forms:       []*Form{softmaxOver("queries", 0, 1, 3, 2), softmaxOver("heads", 0, 3, 2, 1), softmaxOver("examples", 3, 1, 2, 0)},
	},
	{
		ID: "softmax-overflow", Area: "Attention",
		Explanation: "exp overflows above 88 in float32 and 709 in float64, and then inf/inf is NaN. Trained models reach such scores.",
		Fix:         "Subtract each row's largest score before exp.",
		Probe:       "The block is right on usual scores, and gives NaN or zeros in just the rows where exp overflows.",
		Forms: []*Form{
			shiftedBy("the softmax does not subtract the largest score", func([]float64) float64 { return 0 }),
			shiftedBy("the softmax subtracts the largest of all scores, and not each row's", slices.Max),
		},
	},
	{
		ID: "softmax-max-floor", Area: "Attention",
		Explanation: "The search for a row's largest score starts at a finite number. A row whose scores are all far below it underflows, and gets zero weights or NaN.",
		Fix:         "Start the row's maximum at minus infinity, or at the row's first score.",
		Probe:       "The block is right on high scores, and gives NaN or zeros in just the rows whose scores are all very low.",
		Forms:       []*Form{flooredAt("-1e4", -1e4), flooredAt("0", 0), flooredAt("-1e5", -1e5)},
	},
	{
		ID: "tile-padding", Area: "Attention",
		Explanation: "A tiled kernel fills its last tile of keys with zeros, or with copies of the last key. Unless they are masked they take a share of the softmax. Lengths that fill whole tiles hide it.",
		Fix:         "Set the scores past the last key to minus infinity.",
		Forms: []*Form{
			tilePadding("the zero keys that fill the last tile of {} are not masked", false, zeroKeys),
			tilePadding("the zero keys that fill the last tile of {} are hidden only by a causal mask", true, zeroKeys),
			tilePadding("the last key is repeated to fill the last tile of {}", false, repeatedKey),
		},
	},
	{
		ID: "head-split", Area: "Attention",
		Explanation: "A head is a slice of each token's features. Reshaping straight to (batch, heads, length, width) deals out tokens to the heads instead.",
		Fix:         "Reshape to (batch, length, heads, width), and then exchange the length and heads axes.",
		Forms: []*Form{
			fixed("heads are split by a reshape with no transpose", spec.AtProjection, 0, func(s *spec.Steps) { s.Split = splitByReshape }),
			fixed("heads are split by a reshape, from the input's layout, with no transpose", spec.AtProjection, 0, func(s *spec.Steps) {
				s.Split = func(p *spec.Pass, x *spec.Array, heads int) *spec.Array {
					if !p.Model.BatchFirst {
						x = p.Reshape(p.Permute(x, 1, 0, 2), x.Shape...)
					}
					return splitByReshape(p, x, heads)
				}
			}),
		},
	},
	{
		ID: "head-merge", Area: "Attention",
		Explanation: "Each token's heads are laid side by side before out_proj. Reshaping (batch, heads, length, width) as it is mixes different tokens.",
		Fix:         "Exchange the heads and length axes, and then reshape to (batch, length, d_model).",
		Forms: []*Form{
			fixed("heads are merged by a reshape with no transpose", spec.AtAttention, 0, func(s *spec.Steps) { s.Merge = mergeByReshape }),
			fixed("heads are merged by a reshape, to the input's layout, with no transpose", spec.AtAttention, 0, func(s *spec.Steps) {
				s.Merge = func(p *spec.Pass, x *spec.Array) *spec.Array {
					if p.Model.BatchFirst {
						return mergeByReshape(p, x)
					}
					return p.Permute(p.Reshape(x, x.Shape[2], x.Shape[0], x.Shape[1]*x.Shape[3]), 1, 0, 2)
				}
			}),
		},
	},
}

var crossAttention = []*Family{
	{
		ID: "cross-attention-swapped", Area: "Cross-attention",
		Explanation: "Queries come from the decoder, and keys and values from memory. The other way round runs only while the two lengths are equal.",
		Fix:         "Call the attention with (query=x, key=memory, value=memory).",
		Forms: []*Form{
			sources("queries come from memory, and keys and values from the decoder",
				func(x, memory *spec.Array) [3]*spec.Array { return [3]*spec.Array{memory, x, x} }),
			sources("queries and keys come from memory, and values from the decoder",
				func(x, memory *spec.Array) [3]*spec.Array { return [3]*spec.Array{memory, memory, x} }),
		},
	},
	{
		ID: "cross-attention-causal", Area: "Cross-attention",
		Explanation: "Every decoder position may see all of memory. The causal mask is for self-attention alone.",
		Fix:         "Give cross-attention only memory_mask and memory_key_padding_mask.",
		Forms: []*Form{
			crossMask("cross-attention hides the memory after each query's position", hideFuture),
			crossMask("cross-attention is causal, counted from the end of memory", func(p *spec.Pass, d spec.Dims) *spec.Array {
				return p.HideAfter(func(query int) int { return query + d.Keys - d.Queries })
			}),
			crossMask("tgt_mask is applied to cross-attention", func(p *spec.Pass, _ spec.Dims) *spec.Array {
				return p.GivenMask("tgt_mask")
			}),
			crossMask("cross-attention is causal where the lengths are equal", func(p *spec.Pass, d spec.Dims) *spec.Array {
				if d.Queries != d.Keys {
					p.Misfit()
					return spec.Zeros(d.Shape()...)
				}
				return hideFuture(p, d)
			}),
		},
	},
	memoryPaddingIgnored,
	{
		ID: "memory-normed", Area: "Cross-attention",
		Explanation: "A decoder layer normalises only its own stream. Memory arrives as the encoder left it.",
		Fix:         "Pass memory to cross-attention unchanged.",
		Forms: []*Form{
			memoryThrough(2), memoryThrough(1), memoryThrough(3),
			normedMemory("memory is normalised, with no weight or bias", (*spec.Pass).PlainNorm),
		},
	},
}

func power(n int, exponent float64) float64 { return math.Pow(float64(n), exponent) }

func scale(what string, by func(spec.Dims) float64) *Form {
	return fixed(what, spec.AtAttention, 0, func(s *spec.Steps) { s.Scale = by })
}

func fittedScale(what string, guesses []float64, by func(spec.Dims, float64) float64) *Form {
	return fitted(what, spec.AtAttention, 0, guesses, func(s *spec.Steps, value float64) {
		s.Scale = func(d spec.Dims) float64 { return by(d, value) }
	})
}

func softmaxOver(axis string, order ...int) *Form {
	return fixed("the softmax runs over the "+axis, spec.AtAttention, 0, func(s *spec.Steps) {
		s.AllQueries = order[3] == 2
		s.Softmax = func(p *spec.Pass, scores *spec.Array, normalise spec.Transform) *spec.Array {
			return p.Permute(normalise(p, p.Permute(scores, order...)), order...)
		}
	})
}

// shiftedBy gives up on each row whose shifted exponentials could overflow, or underflow and lose digits.
func shiftedBy(what string, shift func(scores []float64) float64) *Form {
	return fixed(what, spec.AtAttention, 0, func(s *spec.Steps) {
		s.Normalise = func(p *spec.Pass, scores *spec.Array) *spec.Array {
			middle := shift(scores.Data)
			return p.SoftmaxWithin(scores, max(middle-safeExponent(p), -math.MaxFloat64), middle+safeExponent(p))
		}
	}).shownBy(ByNaN)
}

// flooredAt gives up on each row whose exponentials could underflow. The probes' scores are a factor of ten apart,
// so that is how well the floor is known.
func flooredAt(words string, floor float64) *Form {
	return &Form{What: "the row's maximum starts near " + words, At: spec.AtAttention, Sign: ByNaN, Vast: floor < -1e4, Change: func(s *spec.Steps, _ float64) {
		s.Normalise = func(p *spec.Pass, scores *spec.Array) *spec.Array {
			return p.SoftmaxWithin(scores, floor-safeExponent(p), math.MaxFloat64)
		}
	}}
}

// tilePadding is a form in which the spare keys of the last tile take part, as weigh says.
func tilePadding(what string, causalHides bool, weigh func(p *spec.Pass, scores *spec.Array, spare float64, softmax spec.Transform) *spec.Array) *Form {
	return fitted(what, spec.AtAttention, 0, doublings(8, 256), func(s *spec.Steps, tile float64) {
		usual := s.Softmax
		s.Softmax = func(p *spec.Pass, scores *spec.Array, normalise spec.Transform) *spec.Array {
			softmax := func(p *spec.Pass, scores *spec.Array) *spec.Array { return usual(p, scores, normalise) }
			spare := (int(tile) - p.Scores.Keys%int(tile)) % int(tile)
			if spare == 0 || causalHides && p.Config.Causal && !p.Attention.Cross {
				return softmax(p, scores)
			}
			return weigh(p, scores, float64(spare), softmax)
		}
	}).whole()
}

// zeroKeys adds one key that scores log(spare), and so takes as much as all the spare ones.
func zeroKeys(p *spec.Pass, scores *spec.Array, spare float64, softmax spec.Transform) *spec.Array {
	keys := p.Scores.Keys
	columns := append(spec.Count(0, keys), 0)
	filled := p.Replace(p.Take(scores, 3, columns), math.Log(spare), func(i int) bool { return i%(keys+1) == keys })
	return p.Take(softmax(p, filled), 3, columns[:keys])
}

func repeatedKey(p *spec.Pass, scores *spec.Array, spare float64, softmax spec.Transform) *spec.Array {
	copies := p.Zeros(p.Scores.Keys)
	copies.Data[p.Scores.Keys-1] = math.Log(1 + spare)
	return softmax(p, p.Add(scores, copies))
}

// safeExponent is how far from 0 the argument of exp may go, with room to spare for a sum.
func safeExponent(p *spec.Pass) float64 {
	return 0.85 * math.Log(tolerance.Of(p.Config.DType).Largest)
}

func splitByReshape(p *spec.Pass, x *spec.Array, heads int) *spec.Array {
	return p.Reshape(x, x.Shape[0], heads, x.Shape[1], x.Shape[2]/heads)
}

func mergeByReshape(p *spec.Pass, x *spec.Array) *spec.Array {
	return p.Reshape(x, x.Shape[0], x.Shape[2], x.Shape[1]*x.Shape[3])
}

func sources(what string, choose func(x, memory *spec.Array) [3]*spec.Array) *Form {
	return fixed(what, spec.AtAttention, spec.Cross, func(s *spec.Steps) { s.Sources = choose })
}

func normedMemory(what string, norm spec.Transform) *Form {
	return fixed(what, spec.AtAttention, spec.Cross, func(s *spec.Steps) { s.Read = norm })
}

func memoryThrough(norm int) *Form {
	return normedMemory(fmt.Sprint("memory goes through norm", norm), func(p *spec.Pass, memory *spec.Array) *spec.Array { return p.Norm(norm, memory) })
}

func crossMask(what string, mask func(*spec.Pass, spec.Dims) *spec.Array) *Form {
	return fixed(what, spec.AtOwnMask, spec.Cross, func(s *spec.Steps) { s.OwnMask = mask })
}

func hideFuture(p *spec.Pass, _ spec.Dims) *spec.Array {
	return p.HideAfter(func(query int) int { return query })
}
