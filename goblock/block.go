package goblock

import (
	"strconv"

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
type Block[T tensor.Float] struct {
	self, cross                         *Attention[T]
	feedForward                         op.Layer[T]
	aroundSelf, aroundCross, aroundFeed *residual[T]
}

// NewBlock returns a decoder layer if c's Kind has a decoder, and otherwise an encoder layer.
func NewBlock[T tensor.Float](w Weights[T], c Config) *Block[T] {
	c = w.resolve(c)
	b := &Block[T]{self: NewAttention(w.At("self_attn"), c)}
	if c.decodes() {
		b.cross = NewAttention(w.At("multihead_attn"), c)
	}
	if c.Experts > 0 {
		b.feedForward = newMixture(w, c)
	} else {
		b.feedForward = NewFeedForward(w, c)
	}
	b.aroundSelf, b.aroundFeed = newResidual(w, c, 1), newResidual(w, c, 2)
	if c.decodes() {
		b.aroundCross, b.aroundFeed = b.aroundFeed, newResidual(w, c, 3)
	}
	return b
}

// Apply runs the block.
func (b *Block[T]) Apply(p *op.Pass[T], x *op.Value[T], c Context[T]) *op.Value[T] {
	x = b.aroundSelf.apply(p, x, func(x *op.Value[T]) *op.Value[T] {
		return b.self.Self(p, x, c.Self, c.Cache.of(b.self))
	})
	if b.cross != nil {
		x = b.aroundCross.apply(p, x, func(x *op.Value[T]) *op.Value[T] {
			return b.cross.Cross(p, x, c.Memory, c.Cross, c.Cache.of(b.cross))
		})
	}
	return b.aroundFeed.apply(p, x, func(x *op.Value[T]) *op.Value[T] { return b.feedForward.Apply(p, x) })
}

// residual is what surrounds a sublayer: x + f(norm(x)) if the norm is first, else norm(x + f(x)).
type residual[T tensor.Float] struct {
	norm               *Norm[T]
	normFirst          bool
	scale              *op.Param[T]
	dropout            float64
	dropoutSite, stage string
}

func newResidual[T tensor.Float](w Weights[T], c Config, number int) *residual[T] {
	n := strconv.Itoa(number)
	r := &residual[T]{
		norm: NewNorm(w.At("norm"+n), c), normFirst: c.NormFirst,
		dropout: c.Dropout, dropoutSite: w.path("dropout" + n), stage: w.path("residual" + n),
	}
	switch c.LayerScale { // each starts as its paper has it
	case PerChannel:
		r.scale = w.At("scale"+n).param("weight", constant(1e-5), c.DModel)
	case Scalar:
		r.scale = w.At("scale"+n).param("weight", constant(0), 1)
	}
	return r
}

func (r *residual[T]) apply(p *op.Pass[T], x *op.Value[T], f func(*op.Value[T]) *op.Value[T]) *op.Value[T] {
	mark := p.Mark()
	if r.normFirst {
		return p.Release(mark, r.add(p, x, f(r.norm.Apply(p, x))))
	}
	return p.Release(mark, r.norm.Apply(p, r.add(p, x, f(x))))
}

func (r *residual[T]) add(p *op.Pass[T], x, branch *op.Value[T]) *op.Value[T] {
	if r.scale != nil {
		branch = p.Scale(branch, r.scale)
	}
	return p.Stage(r.stage, p.Add(x, p.Dropout(r.dropoutSite, branch, r.dropout)))
}
