package kernel

import (
	"math"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Dropout decides the fate of each element of one tensor. A draw depends only on the seed and the
// element's index, so the backward pass and any thread can repeat it without a stored mask.
type Dropout[T tensor.Float] struct {
	keep      []bool // replayed instead of drawn, if set
	seed      uint64
	dropBelow uint64
	factors   [2]T // for dropped and kept elements
}

// NewDropout drops with probability rate, or as keep says if that is not nil.
func NewDropout[T tensor.Float](rate float64, seed uint64, keep []bool) Dropout[T] {
	d := Dropout[T]{keep: keep, seed: seed, dropBelow: uint64(math.Ldexp(rate, 53))}
	if rate < 1 {
		d.factors[1] = T(1 / (1 - rate))
	}
	return d
}

// Active reports whether anything can be dropped.
func (d Dropout[T]) Active() bool { return d.dropBelow > 0 }

func (d *Dropout[T]) factor(index int) T {
	if d.keep != nil {
		if d.keep[index] {
			return d.factors[1]
		}
		return 0
	}
	// SplitMix64's output function, on the index-th state.
	z := d.seed + uint64(index)*0x9e3779b97f4a7c15
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return d.factors[(d.dropBelow-1-(z^z>>31)>>11)>>63] // no branch, as it could not be predicted
}

// Drop sets dst to x with d applied.
func (e *Engine[T]) Drop(dst, x []T, d Dropout[T]) {
	size, tasks := e.split(len(x), taskElements)
	e.Each(tasks, 6*size, func(task int) {
		for i := task * size; i < min((task+1)*size, len(x)); i++ {
			dst[i] = x[i] * d.factor(i)
		}
	})
}
