package goblock

import (
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// head turns the last hidden state into logits.
type head[T tensor.Float] struct {
	linear     Linear[T]
	scale, cap float64
}

func newHead[T tensor.Float](w Weights[T], m *arch.Model) *head[T] {
	n, matrix := m.Head, m.Head.Path
	if n.Tied {
		matrix = m.Embedding.Tokens.Path
	}
	h := &head[T]{Linear[T]{path: w.path(n.Path), weight: w.At(matrix).param("weight", fanIn(n.In), n.Out, n.In)}, n.Scale, n.Cap}
	if n.Bias {
		h.linear.bias = w.At(n.Path).param("bias", fanIn(n.In), n.Out)
	}
	return h
}

func (h *head[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	if h.scale != 0 {
		x = p.Times(x, h.scale)
	}
	if x = h.linear.Apply(p, x); h.cap != 0 {
		x = p.Cap(x, h.cap)
	}
	return x
}
