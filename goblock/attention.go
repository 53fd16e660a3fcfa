package goblock

import (
	"math/rand/v2"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Attention is nn.MultiheadAttention, with grouped queries, RoPE and the other variants as options.
type Attention[T tensor.Float] struct {
	settings     op.Attention[T]
	weight, bias []*op.Param[T] // of q, k and v
	out          *Linear[T]
	rotary       *op.Rotary
	norms        [3]*Norm[T] // of q and k; v has none
}

// NewAttention takes in_proj_weight, out_proj.weight and their biases.
func NewAttention[T tensor.Float](w Weights[T], c Config) *Attention[T] {
	m := w.describe(c)
	n := *m.Body.Blocks[0].Branch(arch.SelfAttention).Attention
	n.Path, n.Out.Path = "", "out_proj"
	if n.QNorm != nil {
		n.QNorm.Path, n.KNorm.Path = "q_norm", "k_norm"
	}
	return newAttention(w, w, m, &n)
}

// newAttention takes the weights that layers share from root, and the rest from w.
func newAttention[T tensor.Float](root, w Weights[T], m *arch.Model, n *arch.Attention) *Attention[T] {
	own, rows := w.At(n.Path), n.Rows()
	a := &Attention[T]{
		settings: op.Attention[T]{Path: own.prefix, Heads: n.Heads, KVHeads: n.KVHeads, Dropout: m.Dropout, Scale: n.Scale, Cap: n.Cap},
		weight:   own.split("in_proj_weight", xavier(m.Width, rows[0]+rows[1]+rows[2]), rows[:], m.Width),
		bias:     make([]*op.Param[T], len(rows)),
	}
	if n.Bias {
		a.bias = own.split("in_proj_bias", constant(0), rows[:])
	}
	a.out = newLinear(w, n.Out, constant(0))
	a.out.path = own.prefix // in PyTorch, this is the attention module's own output
	if r := n.Rotary; r != nil {
		a.rotary = &op.Rotary{Base: r.Base, HeadWidth: n.HeadWidth, Neighbours: r.Pairing == Neighbours, Width: r.Width, Scaling: r.Scaling}
	}
	a.norms[0], a.norms[1] = newNorm(w, n.QNorm), newNorm(w, n.KNorm)
	d := &a.settings.Distances
	if d.Window, d.ALiBi = n.Window, n.ALiBi; n.Relative != nil {
		d.Table = root.At(n.Relative.Path).param("weight", (*rand.Rand).NormFloat64, n.Relative.Buckets, n.Heads)
		d.Reach, d.PastOnly = n.Relative.Distance, n.Relative.Causal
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
	y := p.Linear(x, a.weight[part], a.bias[part])
	if norm := a.norms[part]; norm != nil {
		return p.Normalise(y, norm.settings) // it is no stage: q and k are, after any RoPE
	}
	return y
}

func (a *Attention[T]) attend(p *op.Pass[T], q, k, v *op.Value[T], masks op.Masks[T], cache *op.KV[T]) *op.Value[T] {
	settings := a.settings
	settings.Masks, settings.Cache = masks, cache
	return a.out.Apply(p, p.Attend(settings, q, k, v))
}
