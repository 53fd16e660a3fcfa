package spec

import (
	"slices"
	"sync"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Array is a tensor that never changes once it is made, so passes may share it.
type Array struct {
	Shape tensor.Shape
	Data  []float64

	// A large weight matrix that is mostly zeros is held as entries, and has no Data. This is what keeps
	// probes cheap at any size. Only Linear, Rows and Move take such a matrix.
	entries []entry
	// A bool input is held as bools, and has no Data. Masks grow with the square of the length, and would take
	// eight times the memory as numbers. Only reader takes such an array.
	bools []bool
}

type entry struct {
	row, column int
	value       float64
}

// Zeros returns an array of zeros.
func Zeros(shape ...int) *Array {
	return &Array{Shape: shape, Data: make([]float64, tensor.Shape(shape).Len())}
}

// width is the size of the last axis.
func (a *Array) width() int { return a.Shape[len(a.Shape)-1] }

func (a *Array) sparse() bool { return a.Data == nil }

// reader returns the function that copies an input's values from an offset on. A true is read as truth.
func (a *Array) reader(truth float64) func(to []float64, offset int) {
	if a.bools == nil {
		return func(to []float64, offset int) { copy(to, a.Data[offset:]) }
	}
	return func(to []float64, offset int) {
		for i, set := range a.bools[offset:][:len(to)] {
			if to[i] = 0; set {
				to[i] = truth
			}
		}
	}
}

// Detach returns the same values, through which no gradient flows.
func Detach(x *Array) *Array { return new(*x) }

// Reshape gives the same values another shape.
func (p *Pass) Reshape(x *Array, shape ...int) *Array {
	p.require(tensor.Shape(shape).Len() == len(x.Data), "cannot reshape", x.Shape, shape)
	y := p.array(x.Data, shape...)
	if p.taping {
		p.onBackward(y, func(dy []float64) { addTo(p.gradient(x), dy) })
	}
	return y
}

// Permute reorders the axes of an array that has at most four.
func (p *Pass) Permute(x *Array, axes ...int) *Array {
	p.require(len(axes) == len(x.Shape), "cannot permute", x.Shape, axes)
	shape := p.ints(len(axes))
	sizes, strides := [4]int{1, 1, 1, 1}, [4]int{}
	for to, from := range axes {
		shape[to] = x.Shape[from]
		slot := to + 4 - len(axes)
		sizes[slot], strides[slot] = shape[to], x.Shape[from+1:].Len()
	}
	lines := p.ints(sizes[0] * sizes[1] * sizes[2])[:0]
	for a := range sizes[0] {
		for b := range sizes[1] {
			for c := range sizes[2] {
				lines = append(lines, a*strides[0]+b*strides[1]+c*strides[2])
			}
		}
	}
	return p.gather(x, shape, lines, strides[3])
}

// Take picks indices along one axis.
func (p *Pass) Take(x *Array, axis int, indices []int) *Array {
	inner := x.Shape[axis+1:].Len()
	lines := p.ints(x.Shape[:axis].Len() * len(indices))[:0]
	for outer := range x.Shape[:axis].Len() {
		for _, index := range indices {
			p.require(index >= 0 && index < x.Shape[axis], "an index is out of range", []int{index}, x.Shape)
			lines = append(lines, (outer*x.Shape[axis]+index)*inner)
		}
	}
	shape := slices.Clone(x.Shape)
	shape[axis] = len(indices)
	return p.gather(x, shape, lines, 1)
}

// gather copies equally long lines out of x, given where each starts and the step along it.
func (p *Pass) gather(x *Array, shape, lines []int, step int) *Array {
	y := p.unset(shape...)
	length := len(y.Data) / max(len(lines), 1)
	for line, start := range lines {
		to := y.Data[line*length:][:length]
		for i := range to {
			to[i] = x.Data[start+i*step]
		}
	}
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			dx := p.gradient(x)
			for i, g := range dy {
				dx[lines[i/length]+i%length*step] += g
			}
		})
	}
	return y
}

// Rows returns count rows of a matrix, or elements of a vector, from the first one given.
func (p *Pass) Rows(w *Array, first, count int) *Array {
	p.require(first+count <= w.Shape[0], "too few rows", w.Shape, []int{first + count})
	if w.sparse() {
		return p.Move(w, count, func(row, column int) (int, int) { return row - first, column })
	}
	width := w.Shape[1:].Len()
	y := p.array(w.Data[first*width:][:count*width], w.Shape...)
	y.Shape[0] = count
	if p.taping {
		p.onBackward(y, func(dy []float64) { addTo(p.gradient(w)[first*width:], dy) })
	}
	return y
}

// Move sends each element of a matrix to another place in one with the given number of rows, and drops
// those sent outside it. A vector counts as one column.
func (p *Pass) Move(w *Array, rows int, to func(row, column int) (int, int)) *Array {
	shape, width := append([]int{rows}, w.Shape[1:]...), w.Shape[1:].Len()
	if w.sparse() {
		y := &Array{Shape: shape, entries: make([]entry, 0, len(w.entries))}
		for _, e := range w.entries {
			if row, column := to(e.row, e.column); row >= 0 && row < rows {
				y.entries = append(y.entries, entry{row, column, e.value})
			}
		}
		return y
	}
	each := func(visit func(from, to int)) {
		for r := range w.Shape[0] {
			for c := range width {
				if row, column := to(r, c); row >= 0 && row < rows {
					visit(r*width+c, row*width+column)
				}
			}
		}
	}
	y := p.Zeros(shape...)
	each(func(from, to int) { y.Data[to] = w.Data[from] })
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			dw := p.gradient(w)
			each(func(from, to int) { dw[from] += dy[to] })
		})
	}
	return y
}

func addTo(sum, values []float64) { floats.Add(sum[:len(values)], values) }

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
