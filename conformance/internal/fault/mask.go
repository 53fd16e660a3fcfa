package fault

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/spec"
)

var masks = []*Family{
	{
		ID: "mask-inverted", Area: "Masks",
		Explanation: "In torch.nn's layers a true in a bool mask hides a key. In scaled_dot_product_attention and most other libraries it keeps it.",
		Fix:         "Hide the keys where a bool mask is true, and add a float mask as it is.",
		Forms: []*Form{
			reread("the mask hides what it should show", 0, inverted),
			reread("the mask hides where it is 0", spec.Finite, func(v float64) float64 { return hideIf(v == 0) }),
			reread("0 and minus infinity are exchanged in the mask", spec.Finite, func(v float64) float64 { return finitePart(v) + hideIf(v == 0) }),
			reread("the mask is subtracted", spec.Finite, func(v float64) float64 { return -v }),
			fixed("the two masks are merged, and then hide what they should show", spec.AtOwnMask, spec.Combined, func(s *spec.Steps) {
				s.Merged = eachValue(inverted)
			}),
		},
	},
	maskIgnored,
	{
		ID: "mask-after-softmax", Area: "Masks",
		Explanation: "A mask acts on the scores. Zeroing weights afterwards leaves rows that do not sum to 1, and hidden keys still change the others' weights.",
		Fix:         "Add the mask to the scores, as minus infinity where it hides, before the softmax.",
		Forms: []*Form{
			afterSoftmax("hidden keys get weight 0 only after the softmax", 0, finitePart, shown),
			afterSoftmax("weights are multiplied by exp(mask) after the softmax", spec.Finite, nothing, math.Exp),
			fixed("the mask is added after the softmax", spec.AtMask, 0, func(s *spec.Steps) {
				s.Hide, s.After = unmasked, (*spec.Pass).Add
			}),
			filledAfterSoftmax("hidden weights are set to {} after the softmax", 0),
			filledAfterSoftmax("{} is added to hidden weights after the softmax", 1),
			{What: "weights are masked after the softmax and renormalised, which fails when hidden scores dominate", At: spec.AtMask, Sign: ByNaN,
				Change: func(s *spec.Steps, _ float64) { s.Hide = hideOrUnderflow }},
			afterSoftmax("hidden keys get weight 0 after the softmax, and finite values are not added", spec.Finite, nothing, shown),
			afterSoftmax("weights are zeroed after the softmax where the mask is not 0", spec.Finite, nothing, isZero),
		},
	},
	{
		ID: "mask-multiplied", Area: "Masks",
		Explanation: "A score of 0 is an ordinary score, so a key that is masked by multiplying still gets weight.",
		Fix:         "Set hidden scores to minus infinity, not to 0.",
		Forms: []*Form{
			{What: "hidden scores become 0", At: spec.AtMask, Change: replaceHidden(false)},
			{What: "hidden scores become 0, unless the other mask hides them", At: spec.AtMask, Needs: spec.Combined, Change: replaceHidden(true)},
			multiplied("hidden scores become 0, and finite values are not added", spec.Finite, shown),
			multiplied("scores become 0 where the mask is not 0", spec.Finite, isZero),
			multiplied("scores are multiplied by exp(mask)", spec.Finite, math.Exp),
			multiplied("scores are multiplied by the mask", spec.Float, func(v float64) float64 { return v }),
		},
	},
	{
		ID: "mask-finite-fill", Area: "Masks",
		Explanation: "A hidden score is minus infinity. A finite stand-in lets hidden keys through once real scores come near it.",
		Fix:         "Use minus infinity, or a fill far beyond any score, such as -1e9.",
		Forms: []*Form{
			setFill,
			fitted("hidden scores are set to {}, unless the other mask hides them", spec.AtMask, spec.Combined, fillsOr0, replaceHidden(true)),
			addFill,
			fitted("the two masks are merged, and {} is added to hidden scores", spec.AtOwnMask, spec.Combined, fills, func(s *spec.Steps, fill float64) {
				s.Merged = eachValue(filled(fill))
			}),
		},
	},
	{
		ID: "bool-mask-added", Area: "Masks",
		Explanation: "A bool mask marks the keys to hide. Added to the scores, it raises those by 1 and hides nothing.",
		Fix:         "Use masked_fill with a bool mask, and add only a float one.",
		Forms:       []*Form{reread("a bool mask is added to the scores, as 1 and 0", 0, func(v float64) float64 { return 1 - shown(v) }).unless(spec.Float)},
	},
	{
		ID: "float-mask-as-bool", Area: "Masks",
		Explanation: "A float mask is added to the scores. Its finite values, such as ALiBi's, shift attention and hide nothing.",
		Fix:         "Add a float mask to the scores; do not turn it into a bool one.",
		Forms: []*Form{
			reread("every value but 0 hides its key", spec.Finite, func(v float64) float64 { return hideIf(v != 0) }),
			reread("only minus infinity counts, and finite values are not added", spec.Finite, func(v float64) float64 { return hideIf(v == spec.Hidden) }),
			reread("every negative value hides its key", spec.Finite, func(v float64) float64 { return hideIf(v < 0) }),
		},
	},
	{
		ID: "head-mask-order", Area: "Masks",
		Explanation: "A 3-D mask is (batch × heads, queries, keys), with the heads of one example next to each other.",
		Fix:         "Read slice example × nhead + head.",
		Forms: []*Form{rearranged("a 3-D mask is read as (heads, batch)", spec.PerHead, 0, func(p *spec.Pass, m *spec.Array, example, head, query, key int) float64 {
			slice := head*m.Shape[0] + example
			return p.At(m, slice/m.Shape[1], slice%m.Shape[1], query, key)
		})},
	},
	{
		ID: "causal-off-by-one", Area: "Masks",
		Explanation: "Position i sees positions 0 to i, itself included. One more leaks the next token in training; one fewer hides the token from itself.",
		Fix:         "Hide key j from query i exactly when j > i: triu(diagonal=1).",
		Forms: []*Form{
			diagonal("each position sees the next one", 0, func(query, key int) bool { return key == query+1 }),
			diagonal("a position does not see itself", spec.Hidden, func(query, key int) bool { return key == query }),
			diagonal("only the first position sees itself", spec.Hidden, func(query, key int) bool { return key == query && key > 0 }),
		},
	},
	paddingIgnored,
	{
		ID: "padding-mask-on-queries", Area: "Masks",
		Explanation: "A key padding mask is (batch, keys), and hides columns of the scores. Padded positions still attend like any other.",
		Fix:         "Broadcast the padding mask as (batch, 1, 1, keys).",
		Forms: []*Form{
			onQueries("the padding mask hides queries instead of keys", ByNumbers, func(_, ofQuery float64) float64 { return ofQuery }),
			onQueries("the padding mask hides queries as well as keys", ByRows, func(ofKey, ofQuery float64) float64 { return ofKey + ofQuery }),
			onQueries("each score gets the lower of its query's and its key's padding mask", ByRows, math.Min),
		},
	},
}

var (
	maskIgnored = &Family{
		ID: "mask-ignored", Area: "Masks",
		Explanation: "The mask never reaches the scores, so each position sees keys that it must not, and a decoder sees the future.",
		Fix:         "Pass each mask named down to the attention, and apply it. masked_fill returns a new tensor.",
		Forms:       []*Form{ignored(0, spec.Padding)},
	}
	paddingIgnored = &Family{
		ID: "padding-mask-ignored", Area: "Masks",
		Explanation: "Padding tokens are attended to, so an example's result depends on how long its neighbours in the batch are.",
		Fix:         "Hide the keys that the key padding mask marks, from every query and head, as well as any that the attention mask hides.",
		Forms:       []*Form{ignored(spec.Padding, spec.Cross)},
	}
	memoryPaddingIgnored = &Family{
		ID: "memory-padding-ignored", Area: "Cross-attention",
		Explanation: "The decoder attends to the padding in memory, so a result depends on the other source sequences in the batch.",
		Fix:         "Pass memory_key_padding_mask to cross-attention.",
		Forms:       []*Form{ignored(spec.Padding|spec.Cross, 0)},
	}

	setFill = fitted("hidden scores are set to {}", spec.AtMask, 0, fillsOr0, replaceHidden(false))
	addFill = fitted("{} is added to hidden scores", spec.AtMask, 0, fills, func(s *spec.Steps, fill float64) {
		s.Read = s.Read.Then(eachValue(filled(fill)))
	})

	// HarmlessFills are the usual stand-ins for minus infinity. They matter only in a row with no visible key,
	// where each gives values of its own. The last swallows the scores, as -1e9 does in float32.
	HarmlessFills = []Change{{Form: setFill, Value: -1e9}, {Form: addFill, Value: -1e9}, {Form: addFill, Value: -1e30}}

	fills    = decades(-1, -1, 6)
	fillsOr0 = slices.Concat(fills, []float64{-1e-9, 1e-9, 1e-3})
)

// These read one value of a mask.

func nothing(float64) float64 { return 0 }

func inverted(v float64) float64 { return hideIf(v != spec.Hidden) }

func shown(v float64) float64 { return math.Exp(hideIf(v == spec.Hidden)) }

func isZero(v float64) float64 { return math.Exp(hideIf(v != 0)) }

func finitePart(v float64) float64 { return filled(0)(v) }

func filled(fill float64) func(float64) float64 {
	return func(v float64) float64 {
		if v == spec.Hidden {
			return fill
		}
		return v
	}
}

func hideIf(hidden bool) float64 {
	if hidden {
		return spec.Hidden
	}
	return 0
}

func eachValue(read func(float64) float64) spec.Transform {
	return func(p *spec.Pass, mask *spec.Array) *spec.Array {
		return p.Apply(spec.Function{Value: read, Slope: nothing}, mask)
	}
}

func reread(what string, needs spec.Trait, read func(float64) float64) *Form {
	return fixed(what, spec.AtMask, needs, func(s *spec.Steps) { s.Read = s.Read.Then(eachValue(read)) })
}

func ignored(needs, never spec.Trait) *Form {
	return fixed("the mask is ignored", spec.AtMask, needs, func(s *spec.Steps) { s.Hide = unmasked }).unless(never)
}

func unmasked(_ *spec.Pass, scores, _ *spec.Array) *spec.Array { return scores }

// hideOrUnderflow empties each row whose visible keys would all have weight 0 beside a hidden one.
func hideOrUnderflow(p *spec.Pass, scores, mask *spec.Array) *spec.Array {
	masked, keys := p.Add(scores, mask), scores.Shape[3]
	var lost []bool
	for start := 0; start < len(scores.Data); start += keys {
		lost = append(lost, slices.Max(masked.Data[start:][:keys]) < slices.Max(scores.Data[start:][:keys])-safeExponent(p))
	}
	return p.Replace(masked, spec.Hidden, func(i int) bool { return lost[i/keys] })
}

// filledAfterSoftmax gives a hidden key the fill, plus a share of its own weight.
func filledAfterSoftmax(what string, share float64) *Form {
	return fitted(what, spec.AtMask, 0, []float64{-1e12, -1e9, -1e4, -1}, func(s *spec.Steps, fill float64) {
		s.Hide = joined((*spec.Pass).Add, finitePart)
		s.After = func(p *spec.Pass, weights, mask *spec.Array) *spec.Array {
			kept := eachValue(func(v float64) float64 { return max(shown(v), share) })(p, mask)
			return p.Add(p.Mul(weights, kept), eachValue(func(v float64) float64 { return fill * (1 - shown(v)) })(p, mask))
		}
	})
}

func replaceHidden(keepInfinity bool) func(*spec.Steps, float64) {
	return func(s *spec.Steps, fill float64) {
		s.Hide = func(p *spec.Pass, scores, mask *spec.Array) *spec.Array {
			return p.Replace(p.Add(scores, mask), fill, func(i int) bool {
				return mask.Data[i] == spec.Hidden && (!keepInfinity || scores.Data[i] != spec.Hidden)
			})
		}
	}
}

// joined returns the step that reads each value of a mask, and then joins the result to the scores or weights.
func joined(join func(p *spec.Pass, a, b *spec.Array) *spec.Array, read func(float64) float64) func(p *spec.Pass, x, mask *spec.Array) *spec.Array {
	return func(p *spec.Pass, x, mask *spec.Array) *spec.Array { return join(p, x, eachValue(read)(p, mask)) }
}

func multiplied(what string, needs spec.Trait, factor func(float64) float64) *Form {
	return fixed(what, spec.AtMask, needs, func(s *spec.Steps) { s.Hide = joined((*spec.Pass).Mul, factor) })
}

func afterSoftmax(what string, needs spec.Trait, before, after func(float64) float64) *Form {
	return fixed(what, spec.AtMask, needs, func(s *spec.Steps) {
		s.Hide, s.After = joined((*spec.Pass).Add, before), joined((*spec.Pass).Mul, after)
	})
}

// rearranged moves a mask's values about, and acts before any form that rereads them.
func rearranged(what string, needs, never spec.Trait, value func(p *spec.Pass, m *spec.Array, example, head, query, key int) float64) *Form {
	var rearrange spec.Transform = func(p *spec.Pass, m *spec.Array) *spec.Array {
		return p.Mask(func(example, head, query, key int) float64 { return value(p, m, example, head, query, key) })
	}
	return fixed(what, spec.AtMask, needs, func(s *spec.Steps) { s.Read = rearrange.Then(s.Read) }).unless(never)
}

func diagonal(what string, value float64, on func(query, key int) bool) *Form {
	return rearranged(what, 0, spec.Cross|spec.Padding, func(p *spec.Pass, m *spec.Array, example, head, query, key int) float64 {
		if on(query, key) {
			return value
		}
		return p.At(m, example, head, query, key)
	})
}

func onQueries(what string, sign Sign, combine func(ofKey, ofQuery float64) float64) *Form {
	var turn spec.Transform = func(p *spec.Pass, m *spec.Array) *spec.Array {
		if p.Scores.Queries != p.Scores.Keys {
			p.Misfit()
			return m
		}
		return p.Mask(func(example, head, query, key int) float64 {
			return combine(p.At(m, example, head, query, key), p.At(m, example, head, query, query))
		})
	}
	return fixed(what, spec.AtMask, spec.Padding, func(s *spec.Steps) { s.Read = s.Read.Then(turn) }).shownBy(sign)
}
