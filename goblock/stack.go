package goblock

import (
	"strconv"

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
	c = w.resolve(c)
	s := &Stack[T]{}
	for i := range c.Layers {
		layer := w.At("layers").At(strconv.Itoa(i))
		s.blocks, s.stages = append(s.blocks, NewBlock(layer, c)), append(s.stages, layer.prefix)
	}
	if c.FinalNorm {
		s.norm = NewNorm(w.At("norm"), c)
	}
	return s
}

// Apply runs the blocks in turn.
func (s *Stack[T]) Apply(p *op.Pass[T], x *op.Value[T], c Context[T]) *op.Value[T] {
	mark := p.Mark()
	for i, block := range s.blocks {
		x = p.Release(mark, p.Stage(s.stages[i], block.Apply(p, x, c)))
	}
	if s.norm != nil {
		x = s.norm.Apply(p, x)
	}
	return x
}
