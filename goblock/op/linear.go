package op

import "github.com/torchparity/torchparity/goblock/internal/kernel"

// Activation is a function of each element.
type Activation int

// The activations.
const (
	ReLU     Activation = iota
	GELU                // with erf
	GELUTanh            // PyTorch's approximate="tanh"
	SiLU
)

func (p *Pass[T]) activation(a Activation) (forward, backward kernel.Map[T]) {
	switch a {
	case GELU:
		return p.engine.GELU, p.engine.GELUBackward
	case GELUTanh:
		return p.engine.GELUTanh, p.engine.GELUTanhBackward
	case SiLU:
		return p.engine.SiLU, p.engine.SiLUBackward
	default:
		return p.engine.ReLU, p.engine.ReLUBackward
	}
}

// Linear returns x·wᵀ + bias. The bias may be nil.
func (p *Pass[T]) Linear(x *Value[T], w, bias *Param[T]) *Value[T] {
	y := p.value(x.Layout, w.shape[0])
	p.linear(y, x, w, bias, nil, nil)
	return y
}

// Activated returns a(x·wᵀ + bias) in one sweep. stage names the product before the activation.
func (p *Pass[T]) Activated(stage string, x *Value[T], w, bias *Param[T], a Activation) *Value[T] {
	forward, backward := p.activation(a)
	y := p.value(x.Layout, w.shape[0])
	if !p.Record && !p.traces(stage) {
		p.linear(y, x, w, bias, forward, y.Data)
		return y
	}
	product := p.like(y)
	p.linear(product, x, w, bias, forward, y.Data)
	p.Stage(stage, product)
	if p.Record {
		p.record(y, func(grad []T) { p.accumulate(product, p.zip(backward, product, product.Data, grad).Data) })
	}
	return y
}

func (p *Pass[T]) linear(y, x *Value[T], w, bias *Param[T], then kernel.Map[T], out []T) {
	require(w.matrix().In == x.Width, "the input's width is not the weight's")
	p.engine.Linear(x.Rows(), y.Data, x.Data, w.matrix(), bias.vector(y.Width), then, out)
	if !p.Record {
		return
	}
	p.record(y, func(grad []T) {
		dx := p.like(x).Data
		p.engine.InputGradient(x.Rows(), dx, grad, w.matrix(), x.grad)
		x.grad = dx
		dw, sofar := p.paramGradient(w)
		p.engine.WeightGradient(x.Rows(), w.packed(dw), grad, x.Data, sofar)
		if bias != nil {
			p.engine.ColumnSums(x.Rows(), p.runningGradient(bias), grad)
		}
	})
}
