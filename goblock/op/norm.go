package op

import (
	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// LayerNorm returns (x - mean)/√(variance + eps)·gain + bias for each token. The bias may be nil.
func (p *Pass[T]) LayerNorm(x *Value[T], gain, bias *Param[T], eps float64) *Value[T] {
	return p.Normalise(x, Norm[T]{Width: x.Width, Gain: gain, Bias: bias, Eps: eps})
}

// RMSNorm returns x/√(mean(x²) + eps)·gain for each token.
func (p *Pass[T]) RMSNorm(x *Value[T], gain *Param[T], eps float64) *Value[T] {
	return p.Normalise(x, Norm[T]{Width: x.Width, Gain: gain, Eps: eps, RMS: true})
}

// Norm holds the settings of any norm.
type Norm[T tensor.Float] struct {
	// Width is how many features are normalised together: a token's, or a head's.
	Width int
	// Either may be nil. With PlusOne the factor is 1 + Gain.
	Gain, Bias   *Param[T]
	Eps          float64
	RMS, PlusOne bool
}

// Normalise applies a norm to each run of its width.
func (p *Pass[T]) Normalise(x *Value[T], s Norm[T]) *Value[T] {
	require(s.Width > 0 && x.Width%s.Width == 0, "the norm's width does not divide the input's")
	n := kernel.Norm[T]{Gain: s.Gain.vector(s.Width), Bias: s.Bias.vector(s.Width), Eps: T(s.Eps), KeepMean: s.RMS}
	if s.Gain == nil || s.PlusOne {
		factors := p.scratch(s.Width)
		clear(factors[copy(factors, n.Gain):])
		for i := range factors {
			factors[i]++
		}
		n.Gain = factors
	}
	y := p.like(x)
	p.engine.Normalise(y.Data, x.Data, n)
	if p.Record {
		p.recordNorm(y, x, s.Gain, s.Bias, n)
	}
	return y
}

func (p *Pass[T]) recordNorm(y, x *Value[T], gain, bias *Param[T], n kernel.Norm[T]) {
	p.record(y, func(grad []T) {
		dx, dGain := p.like(x).Data, p.runningGradient(gain)
		if gain == nil {
			dGain = p.scratch(len(n.Gain)) // it is thrown away
		}
		p.engine.NormaliseBackward(dx, dGain, p.runningGradient(bias), grad, x.Data, n)
		p.accumulate(x, dx)
	})
}
