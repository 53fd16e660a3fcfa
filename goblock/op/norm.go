package op

import "github.com/torchparity/torchparity/goblock/internal/kernel"

// LayerNorm returns (x - mean)/√(variance + eps)·gain + bias for each token. The bias may be nil.
func (p *Pass[T]) LayerNorm(x *Value[T], gain, bias *Param[T], eps float64) *Value[T] {
	return p.norm(x, gain, bias, eps, false)
}

// RMSNorm returns x/√(mean(x²) + eps)·gain for each token.
func (p *Pass[T]) RMSNorm(x *Value[T], gain *Param[T], eps float64) *Value[T] {
	return p.norm(x, gain, nil, eps, true)
}

func (p *Pass[T]) norm(x *Value[T], gain, bias *Param[T], eps float64, keepMean bool) *Value[T] {
	n := kernel.Norm[T]{Gain: gain.vector(x.Width), Bias: bias.vector(x.Width), Eps: T(eps), KeepMean: keepMean}
	y := p.like(x)
	p.engine.Normalise(y.Data, x.Data, n)
	if p.Record {
		p.record(y, func(grad []T) {
			dx := p.like(x).Data
			p.engine.NormaliseBackward(dx, p.runningGradient(gain), p.runningGradient(bias), grad, x.Data, n)
			p.accumulate(x, dx)
		})
	}
	return y
}
