package goblock

import (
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
	c = w.resolve(c)
	n := &Norm[T]{path: w.prefix, gain: w.param("weight", constant(1), c.DModel), eps: c.Eps, rms: c.RMSNorm}
	if !c.NoBias && !c.RMSNorm {
		n.bias = w.param("bias", constant(0), c.DModel)
	}
	return n
}

// Apply normalises each token.
func (n *Norm[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	if n.rms {
		return p.Stage(n.path, p.RMSNorm(x, n.gain, n.eps))
	}
	return p.Stage(n.path, p.LayerNorm(x, n.gain, n.bias, n.eps))
}
