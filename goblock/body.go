package goblock

import (
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// body is a Block or a Stack.
type body[T tensor.Float] interface {
	Apply(p *op.Pass[T], x *op.Value[T], c Context[T]) *op.Value[T]
}

// call is a body with its arguments, in a form that threads can share out by example.
type call[T tensor.Float] struct {
	body    body[T]
	x       *op.Value[T]
	context Context[T]
}

func (c *call[T]) Part(p *op.Pass[T], e op.Examples) *op.Value[T] {
	whole := &c.context
	part := Context[T]{Self: whole.Self.Slice(e), Cross: whole.Cross.Slice(e), Memory: p.Slice(whole.Memory, e)}
	return c.body.Apply(p, p.Slice(c.x, e), part)
}

func (m *Model[T]) run(b body[T], p *op.Pass[T], x *op.Value[T], context Context[T]) *op.Value[T] {
	if context.Cache != nil || x.Batch == 1 {
		return b.Apply(p, x, context)
	}
	c, ok := m.calls.Get().(*call[T])
	if !ok {
		c = new(call[T])
	}
	*c = call[T]{b, x, context}
	layerWeights := m.config.DModel * (4*m.config.DModel + 2*m.config.FeedForward*max(m.config.Experts, 1))
	y := p.ByExample(x, layerWeights, c)
	*c = call[T]{}
	m.calls.Put(c)
	return y
}
