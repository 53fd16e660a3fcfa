package op

import (
	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Mask is an attention or key padding mask, as PyTorch means it. The zero Mask is no mask.
type Mask[T tensor.Float] struct {
	shape  tensor.Shape
	values kernel.Mask[T]
}

// BoolMask hides the keys where hide is true.
func BoolMask[T tensor.Float](hide tensor.Tensor[bool]) Mask[T] {
	return Mask[T]{hide.Shape, kernel.Mask[T]{Hide: hide.Data}}
}

// FloatMask adds its values to the attention scores. -Inf hides a key.
func FloatMask[T tensor.Float](add tensor.Tensor[T]) Mask[T] {
	return Mask[T]{add.Shape, kernel.Mask[T]{Add: add.Data}}
}

// Shape returns the mask's shape.
func (m Mask[T]) Shape() tensor.Shape { return m.shape }

// Len returns the number of values that the mask holds.
func (m Mask[T]) Len() int { return m.values.Len() }

// Absent reports whether m is the zero Mask.
func (m Mask[T]) Absent() bool { return m.shape == nil && m.Len() == 0 }

// Masks are all that limits one attention. They apply together. A query that is left with no key
// gets zero weights, as on the plain path of PyTorch 2.5 and later.
type Masks[T tensor.Float] struct {
	Attention Mask[T] // (queries, keys) or (batch·heads, queries, keys)
	Padding   Mask[T] // (batch, keys)
	Causal    bool    // the queries are the last of the keys, and each sees none after itself
}
