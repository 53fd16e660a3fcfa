package op

import (
	"math"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
)

// zip returns a new value of x's shape that holds f(a, b).
func (p *Pass[T]) zip(f kernel.Map[T], x *Value[T], a, b []T) *Value[T] {
	return p.zipRows(f, x, a, kernel.Rows(b, x.Width))
}

func (p *Pass[T]) zipRows(f kernel.Map[T], x *Value[T], a []T, b kernel.Matrix[T]) *Value[T] {
	y := p.like(x)
	p.engine.Apply(f, x.Rows(), x.Width, kernel.Rows(y.Data, x.Width), kernel.Rows(a, x.Width), b)
	return y
}

// Add returns a + b.
func (p *Pass[T]) Add(a, b *Value[T]) *Value[T] {
	require(a.Dims() == b.Dims(), "Add needs equal shapes")
	y := p.zip(p.engine.Add, a, a.Data, b.Data)
	if p.Record {
		p.record(y, func(grad []T) {
			p.accumulate(a, grad)
			p.accumulate(b, grad)
		})
	}
	return y
}

// Mul returns a·b, element by element.
func (p *Pass[T]) Mul(a, b *Value[T]) *Value[T] {
	require(a.Dims() == b.Dims(), "Mul needs equal shapes")
	y := p.zip(p.engine.Mul, a, a.Data, b.Data)
	if p.Record {
		p.record(y, func(grad []T) {
			p.accumulate(a, p.zip(p.engine.Mul, a, grad, b.Data).Data)
			p.accumulate(b, p.zip(p.engine.Mul, a, grad, a.Data).Data)
		})
	}
	return y
}

// Scale multiplies x by a learned factor: one for each feature, or one for all.
func (p *Pass[T]) Scale(x *Value[T], factor *Param[T]) *Value[T] {
	count := len(factor.data)
	require(factor.format == kernel.Full && (count == 1 || count == x.Width), "Scale needs one factor, or one for each feature")
	factors := p.scratch(x.Width)
	for i := range factors {
		factors[i] = factor.data[i%count]
	}
	y := p.zipRows(p.engine.Mul, x, x.Data, kernel.Repeated(factors))
	if p.Record {
		p.record(y, func(grad []T) {
			p.accumulate(x, p.zipRows(p.engine.Mul, x, grad, kernel.Repeated(factors)).Data)
			sums, dFactor := p.scratch(x.Width), p.runningGradient(factor)
			clear(sums)
			p.engine.ColumnSums(x.Rows(), sums, p.zip(p.engine.Mul, x, grad, x.Data).Data)
			for i, sum := range sums {
				dFactor[i%count] += sum
			}
		})
	}
	return y
}

// Times multiplies x by a fixed number.
func (p *Pass[T]) Times(x *Value[T], factor float64) *Value[T] {
	y := p.mapped(x, x.Data, func(_ int, value T) T { return value * T(factor) })
	if p.Record {
		p.record(y, func(grad []T) { p.accumulate(x, p.mapped(x, grad, func(_ int, g T) T { return g * T(factor) }).Data) })
	}
	return y
}

// Cap returns limit·tanh(x/limit), a soft cap.
func (p *Pass[T]) Cap(x *Value[T], limit float64) *Value[T] {
	y := p.mapped(x, x.Data, func(_ int, value T) T { return T(limit * math.Tanh(float64(value)/limit)) })
	if p.Record {
		p.record(y, func(grad []T) {
			p.accumulate(x, p.mapped(x, grad, func(i int, g T) T { return g * (1 - y.Data[i]*y.Data[i]/T(limit*limit)) }).Data)
		})
	}
	return y
}

func (p *Pass[T]) mapped(x *Value[T], data []T, f func(index int, value T) T) *Value[T] {
	y := p.like(x)
	for i, value := range data {
		y.Data[i] = f(i, value)
	}
	return y
}
