package goblock

import (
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
	return newLinear(w, in, out, bias, fanIn(in))
}

func newLinear[T tensor.Float](w Weights[T], in, out int, bias bool, biasInit initialiser) *Linear[T] {
	l := &Linear[T]{path: w.prefix, weight: w.param("weight", fanIn(in), out, in)}
	if bias {
		l.bias = w.param("bias", biasInit, out)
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
