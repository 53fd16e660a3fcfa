package op

import (
	"slices"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Layout says how the rows of a value are ordered: (batch, length) or (length, batch).
type Layout struct {
	Batch, Length int
	BatchFirst    bool
}

// Rows returns the number of tokens.
func (l Layout) Rows() int { return l.Batch * l.Length }

// row returns where a token lies.
func (l Layout) row(example, position int) int {
	if l.BatchFirst {
		return example*l.Length + position
	}
	return position*l.Batch + example
}

// position returns the place in its sequence of the token in a row.
func (l Layout) position(row int) int {
	if l.BatchFirst {
		return row % l.Length
	}
	return row / l.Batch
}

// Value is a row of Width numbers for each token. It belongs to the pass that made it, and is valid
// until that is reset.
type Value[T tensor.Float] struct {
	Layout
	Width int
	Data  []T

	name   string // of an input
	grad   []T    // never written once set, as several values may share it
	memory []T
	slot   int
}

// Dims returns x's shape.
func (x *Value[T]) Dims() [3]int {
	if x.BatchFirst {
		return [3]int{x.Batch, x.Length, x.Width}
	}
	return [3]int{x.Length, x.Batch, x.Width}
}

// Tensor returns a copy of x that outlives the pass.
func (x *Value[T]) Tensor() tensor.Tensor[T] { return x.shaped(x.Data) }

func (x *Value[T]) shaped(data []T) tensor.Tensor[T] {
	dims := x.Dims()
	return tensor.Of(slices.Clone(data), dims[:]...)
}

func (x *Value[T]) row(data []T, row int) []T { return data[row*x.Width:][:x.Width] }

// Input wraps data, which must stay unchanged until the pass is reset. The name is for InputGradient.
func (p *Pass[T]) Input(name string, layout Layout, data []T) *Value[T] {
	require(layout.Batch > 0 && layout.Length > 0 && len(data) > 0 && len(data)%layout.Rows() == 0,
		"the input's data does not fit its layout")
	x := p.value(layout, 0)
	x.name, x.Width, x.Data = name, len(data)/layout.Rows(), data
	return x
}

// value takes the arena's next slot. Its data is whatever was there.
func (p *Pass[T]) value(layout Layout, width int) *Value[T] {
	if p.used == len(p.values) {
		p.values = append(p.values, new(Value[T]))
	}
	x := p.values[p.used]
	data := kernel.Grow(&x.memory, layout.Rows()*width)
	*x = Value[T]{Layout: layout, Width: width, Data: data, memory: x.memory, slot: p.used}
	p.used++
	return x
}

func (p *Pass[T]) like(x *Value[T]) *Value[T] { return p.value(x.Layout, x.Width) }

func (p *Pass[T]) scratch(n int) []T { return p.value(Layout{Batch: 1, Length: 1}, n).Data }

// Mark is a point in a computation, for Release.
type Mark int

// Mark returns the present point.
func (p *Pass[T]) Mark() Mark { return Mark(p.used) }

// Release frees every value made since mark but result, which it returns. So a deep model needs the
// memory of one layer, and finds it in cache. A pass that records frees nothing.
func (p *Pass[T]) Release(mark Mark, result *Value[T]) *Value[T] {
	if p.Record {
		return result
	}
	p.used = int(mark)
	if result.slot >= p.used {
		p.values[result.slot], p.values[p.used] = p.values[p.used], result
		result.slot = p.used
		p.used++
	}
	return result
}
