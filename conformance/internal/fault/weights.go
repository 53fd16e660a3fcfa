package fault

import (
	"fmt"

	"github.com/torchparity/torchparity/conformance/internal/spec"
)

var weights = []*Family{
	{
		ID: "qkv-order", Area: "Weights",
		Explanation: "in_proj_weight and in_proj_bias hold the queries' rows, then the keys', then the values'.",
		Fix:         "Split in_proj along its first axis into Q, K and V, in that order.",
		Forms:       qkvOrders(),
	},
	{
		ID: "qkv-interleaved", Area: "Weights",
		Explanation: "in_proj holds all of Q, then all of K, then all of V. Reshaping its output to (heads, 3, width), as GPT-NeoX does, reads it head by head.",
		Fix:         "Split in_proj's output into three first, and only then into heads.",
		Forms: []*Form{
			fixed("in_proj is read head by head", spec.AtAttention, 0, func(s *spec.Steps) {
				s.UnpackWeight, s.UnpackBias = headByHead(s.UnpackWeight), headByHead(s.UnpackBias)
			}),
			fixed("in_proj_weight is read head by head", spec.AtAttention, 0, func(s *spec.Steps) { s.UnpackWeight = headByHead(s.UnpackWeight) }),
		},
	},
	{
		ID: "weight-transposed", Area: "Weights",
		Explanation: "PyTorch stores a weight as (out, in) and computes x·Wᵀ. Taking it for (in, out) raises no error where it is square.",
		Fix:         "Compute y[o] = sum over i of x[i]·W[o, i], or transpose the weight once when loading it.",
		Forms: []*Form{
			transposed("the weight is read as (in, out)", 0, func(row, column, out, in int) (int, int) {
				flat := row*in + column
				return flat % out, flat / out
			}),
			transposed("the weight is transposed, and then read in its old shape", spec.Oblong, func(row, column, out, in int) (int, int) {
				flat := column*out + row
				return flat / in, flat % in
			}),
		},
	},
	{
		ID: "bias-dropped", Area: "Weights", Choice: true,
		Explanation: "With bias=True every projection and norm has a bias. Many start at 0, so a test on fresh weights cannot see them missing. (The keys' bias cancels in the softmax, so it is never missed.)",
		Fix:         "Load and add each bias named.",
		Forms:       []*Form{fixed("the bias is not added", spec.AtBias, 0, func(s *spec.Steps) { s.Read = func(*spec.Pass, *spec.Array) *spec.Array { return nil } })},
	},
	Untied,
}

// Untied is the family of a head that does not share the token embeddings.
var Untied = &Family{
	ID: "weights-untied", Area: "Weights",
	Explanation: "With tie_weights the head and the token embedding are one matrix, counted once, and its gradient is the sum of both uses.",
	Fix:         "Compute the logits with embed_tokens.weight itself, not with a matrix of the head's own or a copy.",
	Probe:       "With embed_tokens.weight at zero, tied logits are zero and the block's are not. A class is told by its parameter count.",
	Forms: []*Form{
		fixed("the head does not use the token embeddings", spec.AtTiedWeight, spec.Head, func(s *spec.Steps) {
			s.Read = func(_ *spec.Pass, w *spec.Array) *spec.Array { return spec.Zeros(w.Shape...) }
		}),
		fixed("one use of the tied matrix is a copy, and adds nothing to its gradient", spec.AtTiedWeight, 0, func(s *spec.Steps) {
			s.Read = func(_ *spec.Pass, w *spec.Array) *spec.Array { return spec.Detach(w) }
		}).shownBy(ByGradients),
	},
}

func qkvOrders() []*Form {
	var both, weightOnly []*Form
	for _, order := range [][3]int{{1, 0, 2}, {0, 2, 1}, {2, 1, 0}, {1, 2, 0}, {2, 0, 1}} {
		unpack := spec.Unpack(order)
		letters := fmt.Sprintf("is read as %c, %c, %c", "QKV"[order[0]], "QKV"[order[1]], "QKV"[order[2]])
		both = append(both, fixed("in_proj "+letters, spec.AtAttention, 0, func(s *spec.Steps) { s.UnpackWeight, s.UnpackBias = unpack, unpack }))
		weightOnly = append(weightOnly, fixed("in_proj_weight "+letters, spec.AtAttention, 0, func(s *spec.Steps) { s.UnpackWeight = unpack }))
	}
	return append(both, weightOnly...)
}

// headByHead returns the step that takes in_proj for one group after another (its query heads, its key
// head and its value head), and then unpacks it as before.
func headByHead(unpack func(*spec.Pass, *spec.Array, int) *spec.Array) func(*spec.Pass, *spec.Array, int) *spec.Array {
	return func(p *spec.Pass, fused *spec.Array, part int) *spec.Array {
		width, groups := p.Attention.HeadWidth, p.Attention.KVHeads
		queries := p.Attention.Heads / groups * width
		return unpack(p, p.Move(fused, fused.Shape[0], func(row, column int) (int, int) {
			group, within := row/(queries+2*width), row%(queries+2*width)
			if within < queries {
				return group*queries + within, column
			}
			isValue, feature := (within-queries)/width, (within-queries)%width
			return groups*queries + (isValue*groups+group)*width + feature, column
		}), part)
	}
}

func transposed(what string, needs spec.Trait, to func(row, column, out, in int) (int, int)) *Form {
	return fixed(what, spec.AtWeight, needs, func(s *spec.Steps) {
		s.Read = func(p *spec.Pass, w *spec.Array) *spec.Array {
			out, in := w.Shape[0], w.Shape[1]
			if out != in {
				p.MayFail()
			}
			return p.Move(w, out, func(row, column int) (int, int) { return to(row, column, out, in) })
		}
	})
}
