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
