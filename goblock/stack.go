package goblock

import (
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Stack is nn.TransformerEncoder or nn.TransformerDecoder.
type Stack[T tensor.Float] struct {
	blocks []*Block[T]
	stages []string
	norm   *Norm[T]
}

// NewStack takes c.Layers blocks from layers.0 on and, with FinalNorm, norm.
func NewStack[T tensor.Float](w Weights[T], c Config) *Stack[T] {
	if c.Kind == Transformer {
		c.Kind, c.DecoderLayers = Decoder, 0
	}
	m := w.describe(c)
	return newStack(w, m, &m.Body)
}

func newStack[T tensor.Float](w Weights[T], m *arch.Model, n *arch.Stack) *Stack[T] {
	s := &Stack[T]{}
	for i, block := range n.Blocks {
		s.blocks = append(s.blocks, newBlock(w, w.At(block.Path), m, &n.Blocks[i]))
		if s.stages = append(s.stages, ""); block.Path != "" { // a layer by itself has only its output
			s.stages[i] = w.path(block.Path)
		}
	}
	s.norm = newNorm(w.At(n.Path), n.Norm)
	return s
}

// Apply runs the blocks in turn.
func (s *Stack[T]) Apply(p *op.Pass[T], x *op.Value[T], c Context[T]) *op.Value[T] {
	mark := p.Mark()
	for i, block := range s.blocks {
		if x = block.Apply(p, x, c); s.stages[i] != "" {
			p.Stage(s.stages[i], x)
		}
		x = p.Release(mark, x)
	}
	return s.norm.Apply(p, x)
}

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
