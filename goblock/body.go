package goblock

import (
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// call is a stack with its arguments, in a form that threads can share out by example.
type call[T tensor.Float] struct {
	stack   *Stack[T]
	x       *op.Value[T]
	context Context[T]
}

func (c *call[T]) Part(p *op.Pass[T], e op.Examples) *op.Value[T] {
	whole := &c.context
	part := Context[T]{Self: whole.Self.Slice(e), Cross: whole.Cross.Slice(e), Memory: p.Slice(whole.Memory, e)}
	return c.stack.Apply(p, p.Slice(c.x, e), part)
}

func (m *Model[T]) run(b *Stack[T], p *op.Pass[T], x *op.Value[T], context Context[T]) *op.Value[T] {
	if context.Cache != nil || x.Batch == 1 {
		return b.Apply(p, x, context)
	}
	c, ok := m.calls.Get().(*call[T])
	if !ok {
		c = new(call[T])
	}
	*c = call[T]{b, x, context}
	y := p.ByExample(x, m.layerWeights, c)
	*c = call[T]{}
	m.calls.Put(c)
	return y
}
