package goblock

import (
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Attention is nn.MultiheadAttention, with grouped queries and RoPE as options.
type Attention[T tensor.Float] struct {
	settings     op.Attention[T]
	weight, bias []*op.Param[T] // of q, k and v
	out          *Linear[T]
	rotary       *op.Rotary
}

// NewAttention takes in_proj_weight, out_proj.weight and their biases.
func NewAttention[T tensor.Float](w Weights[T], c Config) *Attention[T] {
	m := w.describe(c)
	n := *m.Body.Blocks[0].Branch(arch.SelfAttention).Attention
	n.Path, n.Out.Path = "", "out_proj"
	return newAttention(w, m, &n)
}

func newAttention[T tensor.Float](w Weights[T], m *arch.Model, n *arch.Attention) *Attention[T] {
	own, rows := w.At(n.Path), n.Rows()
	a := &Attention[T]{
		settings: op.Attention[T]{Path: own.prefix, Heads: n.Heads, KVHeads: n.KVHeads, Dropout: m.Dropout},
		weight:   own.split("in_proj_weight", xavier(m.Width, rows[0]+rows[1]+rows[2]), rows[:], m.Width),
		bias:     make([]*op.Param[T], len(rows)),
	}
	if n.Bias {
		a.bias = own.split("in_proj_bias", constant(0), rows[:])
	}
	a.out = newLinear(w, n.Out, constant(0))
	a.out.path = own.prefix // in PyTorch, this is the attention module's own output
	if r := n.Rotary; r != nil {
		a.rotary = &op.Rotary{Base: r.Base, HeadWidth: n.HeadWidth, Neighbours: r.Pairing == Neighbours}
	}
	return a
}

// Self lets the tokens of x attend to each other, and to the earlier ones in cache, which may be nil.
func (a *Attention[T]) Self(p *op.Pass[T], x *op.Value[T], masks op.Masks[T], cache *op.KV[T]) *op.Value[T] {
	q, k, v := a.project(p, x, 0), a.project(p, x, 1), a.project(p, x, 2)
	if a.rotary != nil {
		q, k = p.Rotate(q, *a.rotary, cache.Len()), p.Rotate(k, *a.rotary, cache.Len())
	}
	return a.attend(p, q, k, v, masks, cache)
}

// Cross lets the tokens of x attend to memory. Once cache holds memory's keys and values, memory is not read.
func (a *Attention[T]) Cross(p *op.Pass[T], x, memory *op.Value[T], masks op.Masks[T], cache *op.KV[T]) *op.Value[T] {
	var k, v *op.Value[T]
	if cache.Len() == 0 {
		k, v = a.project(p, memory, 1), a.project(p, memory, 2)
	}
	return a.attend(p, a.project(p, x, 0), k, v, masks, cache)
}

func (a *Attention[T]) project(p *op.Pass[T], x *op.Value[T], part int) *op.Value[T] {
	return p.Linear(x, a.weight[part], a.bias[part])
}

func (a *Attention[T]) attend(p *op.Pass[T], q, k, v *op.Value[T], masks op.Masks[T], cache *op.KV[T]) *op.Value[T] {
	settings := a.settings
	settings.Masks, settings.Cache = masks, cache
	return a.out.Apply(p, p.Attend(settings, q, k, v))
}
