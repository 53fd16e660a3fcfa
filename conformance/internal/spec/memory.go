package spec

import (
	"sync"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// memory holds the small arrays of one pass. A search runs tens of thousands of passes, which would
// otherwise spend most of their time in the allocator.
type memory struct {
	values []float64
	arrays [1 << 9]Array
	sizes  [1 << 13]int

	usedValues, usedArrays, usedSizes int
}

func newMemory(values int) *memory { return &memory{values: make([]float64, values)} }

var memories = sync.Pool{New: func() any { return newMemory(1 << 16) }}

// reset makes the memory free to be used again. Nothing that was made in it may be kept.
func (m *memory) reset() {
	clear(m.arrays[:m.usedArrays])
	m.usedValues, m.usedArrays, m.usedSizes = 0, 0, 0
}

// release hands the memory on to another pass.
func (m *memory) release() {
	m.reset()
	memories.Put(m)
}

// take returns n elements of a block, holding whatever they did, or new ones if it is full.
func take[T any](block []T, used *int, n int) []T {
	if *used+n > len(block) {
		return make([]T, n)
	}
	*used += n
	return block[*used-n : *used : *used]
}

func (p *Pass) ints(n int) []int { return take(p.memory.sizes[:], &p.memory.usedSizes, n) }

// array gives data a shape.
func (p *Pass) array(data []float64, shape ...int) *Array {
	a := &take(p.memory.arrays[:], &p.memory.usedArrays, 1)[0]
	a.Data, a.Shape = data, p.ints(len(shape))
	copy(a.Shape, shape)
	return a
}

// unset returns an array whose every element the caller must write.
func (p *Pass) unset(shape ...int) *Array {
	size := tensor.Shape(shape).Len()
	p.result.Work += size
	return p.array(take(p.memory.values, &p.memory.usedValues, size), shape...)
}

// Zeros returns an array of zeros.
func (p *Pass) Zeros(shape ...int) *Array {
	a := p.unset(shape...)
	clear(a.Data)
	return a
}

// withWidth returns an array of zeros shaped as x, but for the last axis.
func (p *Pass) withWidth(x *Array, width int) *Array {
	shape := p.ints(len(x.Shape))
	shape[copy(shape, x.Shape)-1] = width
	return p.Zeros(shape...)
}
