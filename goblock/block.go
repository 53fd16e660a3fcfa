package goblock

import (
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Context is what a block sees besides its input. The zero Context suits an unmasked encoder.
type Context[T tensor.Float] struct {
	Self, Cross op.Masks[T]
	Memory      *op.Value[T]
	Cache       *Cache[T]
}

// Block is nn.TransformerEncoderLayer or, with cross-attention, nn.TransformerDecoderLayer.
type Block[T tensor.Float] struct{ steps []step[T] }

// step is norm(x + its branches).
type step[T tensor.Float] struct {
	stage    string
	branches []*branch[T]
	norm     *Norm[T]
	noSkip   bool
}

// branch is dropout(scale · after(body(before(x)))).
type branch[T tensor.Float] struct {
	part          arch.Part
	attention     *Attention[T]
	feedForward   op.Layer[T]
	before, after *Norm[T]
	scale         *op.Param[T]
	dropout       float64
	dropoutSite   string
}

// NewBlock returns a decoder layer if c's Kind has a decoder, and otherwise an encoder layer.
func NewBlock[T tensor.Float](w Weights[T], c Config) *Block[T] {
	m := w.describe(c)
	return newBlock(w, w, m, &m.Body.Blocks[0])
}

func newBlock[T tensor.Float](root, w Weights[T], m *arch.Model, n *arch.Block) *Block[T] {
	// Weights are asked for in the order of arch.Model.Params: the bodies, and then what surrounds them.
	built := map[*arch.Branch]*branch[T]{}
	for _, from := range n.Branches() {
		b := &branch[T]{part: from.Part(), dropout: m.Dropout, dropoutSite: w.path(from.Dropout.Path)}
		if from.Dropout.Path == "" {
			b.dropout = 0
		}
		switch built[from] = b; {
		case from.Attention != nil:
			b.attention = newAttention(root, w, m, from.Attention)
		case from.Mixture != nil:
			b.feedForward = newMixture(w, m, from.Mixture)
		default:
			b.feedForward = newFeedForward(w, m, from.MLP)
		}
	}
	block := &Block[T]{}
	for _, from := range n.Steps {
		s := step[T]{stage: w.path(from.Path), noSkip: from.NoSkip}
		for i := range from.Branches {
			around, b := &from.Branches[i], built[&from.Branches[i]]
			b.before, s.norm, b.after = newNorm(w, around.Before), newNorm(w, from.Norm), newNorm(w, around.After)
			if scale := around.Scale; scale != nil {
				start := 1e-5 // as the papers have it: this for each channel, and 0 for a scalar
				if scale.Size == 1 {
					start = 0
				}
				b.scale = w.At(scale.Path).param("weight", constant(start), scale.Size)
			}
			if i > 0 && around.Before != nil && from.Branches[i-1].Before != nil && around.Before.Path == from.Branches[i-1].Before.Path {
				b.before = s.branches[i-1].before
			}
			s.branches = append(s.branches, b)
		}
		block.steps = append(block.steps, s)
	}
	return block
}

// Apply runs the block.
func (b *Block[T]) Apply(p *op.Pass[T], x *op.Value[T], c Context[T]) *op.Value[T] {
	for _, s := range b.steps {
		mark, sum, normed := p.Mark(), x, x
		for i, branch := range s.branches {
			if i == 0 || branch.before != s.branches[i-1].before {
				normed = branch.before.Apply(p, x)
			}
			if y := branch.apply(p, normed, c); i == 0 && s.noSkip {
				sum = y
			} else {
				sum = p.Add(sum, y)
			}
		}
		if !s.noSkip {
			p.Stage(s.stage, sum)
		}
		x = p.Release(mark, s.norm.Apply(p, sum))
	}
	return x
}

// apply takes x after the norm before it, which parallel branches may share.
func (b *branch[T]) apply(p *op.Pass[T], x *op.Value[T], c Context[T]) *op.Value[T] {
	switch b.part {
	case arch.SelfAttention:
		x = b.attention.Self(p, x, c.Self, c.Cache.of(b.attention))
	case arch.CrossAttention:
		x = b.attention.Cross(p, x, c.Memory, c.Cross, c.Cache.of(b.attention))
	default:
		x = b.feedForward.Apply(p, x)
	}
	if x = b.after.Apply(p, x); b.scale != nil {
		x = p.Scale(x, b.scale)
	}
	return p.Dropout(b.dropoutSite, x, b.dropout)
}
