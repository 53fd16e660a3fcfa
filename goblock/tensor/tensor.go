// Package tensor holds a shape and its contiguous, row-major data. It does no arithmetic.
package tensor

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Float is a type that goblock computes in.
type Float interface{ float32 | float64 }

// Element is a type that a tensor can hold: numbers, masks or token ids.
type Element interface{ Float | bool | int64 }

// Shape lists a tensor's dimensions, outermost first. A scalar's shape is empty.
type Shape []int

// Len returns the number of elements in a tensor of this shape.
func (s Shape) Len() int {
	n := 1
	for _, size := range s {
		n *= size
	}
	return n
}

// Equal reports whether two shapes have the same dimensions.
func (s Shape) Equal(other Shape) bool { return slices.Equal(s, other) }

// Index returns the coordinates of the element at a row-major offset.
func (s Shape) Index(offset int) []int {
	index := make([]int, len(s))
	for axis, size := range slices.Backward(s) {
		index[axis] = offset % size
		offset /= size
	}
	return index
}

// String formats the shape as PyTorch's messages do: [8, 12, 64].
func (s Shape) String() string {
	sizes := make([]string, len(s))
	for axis, size := range s {
		sizes[axis] = strconv.Itoa(size)
	}
	return "[" + strings.Join(sizes, ", ") + "]"
}

// Tensor is row-major data with a shape. The zero Tensor stands for an absent one.
type Tensor[T Element] struct {
	Shape Shape
	Data  []T
}

// New returns a tensor of zeros.
func New[T Element](shape ...int) Tensor[T] {
	return Of(make([]T, Shape(shape).Len()), shape...)
}

// Of gives data a shape, without copying it.
func Of[T Element](data []T, shape ...int) Tensor[T] {
	return Tensor[T]{Shape: slices.Clone(shape), Data: data}
}

// Convert returns a copy of t in another float type.
func Convert[To, From Float](t Tensor[From]) Tensor[To] {
	data := make([]To, len(t.Data))
	for i, value := range t.Data {
		data[i] = To(value)
	}
	return Of(data, t.Shape...)
}

// Clone returns a copy that shares nothing with t.
func (t Tensor[T]) Clone() Tensor[T] { return Of(slices.Clone(t.Data), t.Shape...) }

// Absent reports whether t is the zero Tensor.
func (t Tensor[T]) Absent() bool { return t.Shape == nil && t.Data == nil }

// Validate reports whether the data fills the shape exactly.
func (t Tensor[T]) Validate() error {
	elements := 1.0 // a float cannot wrap round to a plausible count
	for _, size := range t.Shape {
		if size < 0 {
			return fmt.Errorf("shape %v has a negative size", t.Shape)
		}
		elements *= float64(size)
	}
	if elements != float64(len(t.Data)) {
		return fmt.Errorf("shape %v needs %.0f values, and the data has %d", t.Shape, elements, len(t.Data))
	}
	return nil
}
