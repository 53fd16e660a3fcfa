package goblock

import (
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Linear is nn.Linear.
type Linear[T tensor.Float] struct {
	path         string
	weight, bias *op.Param[T]
}

// NewLinear takes weight and, if bias is set, bias.
func NewLinear[T tensor.Float](w Weights[T], in, out int, bias bool) *Linear[T] {
	return newLinear(w, arch.Linear{In: in, Out: out, Bias: bias}, fanIn(in))
}

func newLinear[T tensor.Float](w Weights[T], n arch.Linear, biasInit initialiser) *Linear[T] {
	w = w.At(n.Path)
	l := &Linear[T]{path: w.prefix, weight: w.param("weight", fanIn(n.In), n.Out, n.In)}
	if n.Bias {
		l.bias = w.param("bias", biasInit, n.Out)
	}
	return l
}

// Apply returns x·weightᵀ + bias.
func (l *Linear[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	return p.Stage(l.path, p.Linear(x, l.weight, l.bias))
}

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
