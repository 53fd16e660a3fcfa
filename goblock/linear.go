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

func (l *Linear[T]) activated(p *op.Pass[T], x *op.Value[T], a op.Activation) *op.Value[T] {
	return p.Activated(l.path, x, l.weight, l.bias, a)
}
