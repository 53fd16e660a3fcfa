package goblock

import (
	"cmp"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Norm is nn.LayerNorm or nn.RMSNorm over the last dimension.
type Norm[T tensor.Float] struct {
	path     string
	settings op.Norm[T]
}

// NewNorm takes weight and, unless c says NoBias or RMSNorm, bias.
func NewNorm[T tensor.Float](w Weights[T], c Config) *Norm[T] {
	if c.Kind == AttentionOnly {
		c.Kind = EncoderLayer
	}
	step := w.describe(c).Body.Blocks[0].Steps[0]
	n := *cmp.Or(step.Norm, step.Branches[0].Before, step.Branches[0].After)
	n.Path = ""
	return newNorm(w, &n)
}

// newNorm returns nil for no norm.
func newNorm[T tensor.Float](w Weights[T], n *arch.Norm) *Norm[T] {
	if n == nil {
		return nil
	}
	w = w.At(n.Path)
	s := op.Norm[T]{Width: n.Width, Eps: n.Eps, RMS: n.RMS, PlusOne: n.Gain == arch.OffsetGain}
	switch n.Gain {
	case "":
		s.Gain = w.param("weight", constant(1), n.Width)
	case arch.OffsetGain:
		s.Gain = w.param("weight", constant(0), n.Width)
	}
	if n.Bias {
		s.Bias = w.param("bias", constant(0), n.Width)
	}
	return &Norm[T]{w.prefix, s}
}

// Apply normalises each token. A nil Norm does nothing.
func (n *Norm[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	if n == nil {
		return x
	}
	return p.Stage(n.path, p.Normalise(x, n.settings))
}
