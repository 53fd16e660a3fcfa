package goblock

import (
	"cmp"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Norm is nn.LayerNorm or nn.RMSNorm over the last dimension.
type Norm[T tensor.Float] struct {
	path       string
	gain, bias *op.Param[T]
	eps        float64
	rms        bool
}

// NewNorm takes weight and, unless c says NoBias or RMSNorm, bias.
func NewNorm[T tensor.Float](w Weights[T], c Config) *Norm[T] {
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
	norm := &Norm[T]{path: w.prefix, gain: w.param("weight", constant(1), n.Width), eps: n.Eps, rms: n.RMS}
	if n.Bias {
		norm.bias = w.param("bias", constant(0), n.Width)
	}
	return norm
}

// Apply normalises each token. A nil Norm does nothing.
func (n *Norm[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	if n == nil {
		return x
	}
	if n.rms {
		return p.Stage(n.path, p.RMSNorm(x, n.gain, n.eps))
	}
	return p.Stage(n.path, p.LayerNorm(x, n.gain, n.bias, n.eps))
}
