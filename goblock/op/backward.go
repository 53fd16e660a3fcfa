package op

import (
	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// step is one entry of the tape: back passes the gradient of out on to what out was made from.
type step[T tensor.Float] struct {
	out  *Value[T]
	back func(grad []T)
}

// gradient is laid out as its parameter is, and its memory serves pass after pass.
type gradient[T tensor.Float] struct {
	data    []T
	reached bool
}

func (p *Pass[T]) record(out *Value[T], back func(grad []T)) {
	p.tape = append(p.tape, step[T]{out, back})
}

// Backward computes the gradients of sum(y·grad), for every parameter and input that y depends on.
// grad may be nil if y is one number, such as a loss. It needs Record, and uses the tape up.
func (p *Pass[T]) Backward(y *Value[T], grad []T) {
	require(p.Record && len(p.tape) > 0, "Backward needs a forward pass with Record set")
	if grad == nil {
		grad = []T{1}
	}
	require(len(grad) == len(y.Data), "the gradient must have the size of the value")
	y.grad = grad
	for len(p.tape) > 0 {
		last := p.tape[len(p.tape)-1]
		p.tape = p.tape[:len(p.tape)-1]
		if last.out.grad != nil {
			last.back(last.out.grad)
		}
	}
}

// Gradient returns a copy of a parameter's gradient: the sum over all its uses, or zeros if it had none.
func (p *Pass[T]) Gradient(w *Param[T]) tensor.Tensor[T] {
	if g := p.gradients[w]; g != nil && g.reached {
		return w.unpack(g.data, kernel.Full)
	}
	return tensor.New[T](w.shape...)
}

// InputGradient returns a copy of the gradient of the Input of that name. It is absent if there is none.
func (p *Pass[T]) InputGradient(name string) tensor.Tensor[T] {
	for _, x := range p.values[:p.used] {
		if x.name == name && x.grad != nil {
			return x.shaped(x.grad)
		}
	}
	return tensor.Tensor[T]{}
}

// accumulate adds grad to the gradient of x.
func (p *Pass[T]) accumulate(x *Value[T], grad []T) {
	if x.grad != nil {
		grad = p.zip(p.engine.Add, x, x.grad, grad).Data
	}
	x.grad = grad
}

// paramGradient returns where w's gradient goes, and what is there so far: nil at its first use.
func (p *Pass[T]) paramGradient(w *Param[T]) (data, sofar []T) {
	g := p.gradients[w]
	if g == nil {
		g = &gradient[T]{data: kernel.Alloc[T](w.size())}
		p.gradients[w] = g
	}
	if g.reached {
		sofar = g.data
	}
	g.reached = true
	return g.data, sofar
}

// runningGradient returns w's gradient so far, to be added to. It is nil for no parameter.
func (p *Pass[T]) runningGradient(w *Param[T]) []T {
	if w == nil {
		return nil
	}
	data, sofar := p.paramGradient(w)
	if sofar == nil {
		clear(data)
	}
	return data
}
