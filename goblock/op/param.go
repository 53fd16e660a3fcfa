package op

import (
	"io"
	"slices"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Param is a learned vector or matrix. A matrix is packed for the kernels once, and kept only so.
// Any number of passes may read a Param at once.
type Param[T tensor.Float] struct {
	shape  tensor.Shape
	data   []T
	format kernel.Format
}

// NewParam copies a vector, or a matrix of PyTorch's shape (outputs, inputs).
func NewParam[T tensor.Float](t tensor.Tensor[T]) *Param[T] {
	require(t.Validate() == nil && len(t.Data) > 0 && (len(t.Shape) == 1 || len(t.Shape) == 2),
		"a parameter is a vector or a matrix, with values")
	w := &Param[T]{shape: slices.Clone(t.Shape)}
	if len(t.Shape) == 1 {
		w.data = kernel.Alloc[T](len(t.Data))
		copy(w.data, t.Data)
		return w
	}
	w.data = kernel.Alloc[T](kernel.PackedLen[T](t.Shape[0], t.Shape[1]))
	kernel.Sets[T]()[0].Pack(w.packed(w.data), t.Data)
	return w
}

// Tensor returns a copy of the parameter's values.
func (w *Param[T]) Tensor() tensor.Tensor[T] { return w.unpack(w.data, w.format) }

// size returns the length of w's data in full precision, and so of its gradient.
func (w *Param[T]) size() int {
	if w.format != kernel.Full {
		return 2 * len(w.data)
	}
	return len(w.data)
}

// matrix views w's own values.
func (w *Param[T]) matrix() kernel.Packed[T] {
	m := w.packed(w.data)
	m.Format = w.format
	return m
}

// packed views data in full precision that is laid out as w's own is.
func (w *Param[T]) packed(data []T) kernel.Packed[T] {
	require(len(w.shape) == 2, "the parameter must be a matrix")
	return kernel.Packed[T]{Data: data, Out: w.shape[0], In: w.shape[1]}
}

func (w *Param[T]) unpack(data []T, format kernel.Format) tensor.Tensor[T] {
	t := tensor.New[T](w.shape...)
	if len(w.shape) == 1 {
		copy(t.Data, data)
	} else {
		kernel.Sets[T]()[0].Unpack(t.Data, kernel.Packed[T]{Data: data, Out: w.shape[0], In: w.shape[1], Format: format})
	}
	return t
}

// vector returns the values of a vector of the given length, or nil for no parameter.
func (w *Param[T]) vector(length int) []T {
	if w == nil {
		return nil
	}
	require(len(w.shape) == 1 && len(w.data) == length, "a vector parameter has the wrong length")
	return w.data
}

// Half is a format of 16-bit floats.
type Half kernel.Format

// The formats, as PyTorch names them.
const (
	Float16  = Half(kernel.Float16)
	BFloat16 = Half(kernel.BFloat16)
)

// KeepsHalves reports whether this processor's kernels for T widen 16-bit weights as they multiply.
func KeepsHalves[T tensor.Float]() bool { return kernel.KeepsHalves[T]() }

// ReadHalves reads a row-major, little-endian matrix, and keeps it in 16 bits until Adam changes it. Results have the
// same bits as with NewParam of the same values. They come more slowly unless KeepsHalves is true.
func ReadHalves(r io.Reader, format Half, outputs, inputs int) (*Param[float32], error) {
	require(format == Float16 || format == BFloat16, "the kernels do not take this format")
	require(outputs > 0 && inputs > 0, "a parameter has values")
	w, err := kernel.ReadHalves[float32](r, kernel.Format(format), outputs, inputs)
	if err != nil {
		return nil, err
	}
	return &Param[float32]{shape: tensor.Shape{outputs, inputs}, data: w.Data, format: w.Format}, nil
}

// widen gives w the full precision that a step of training needs.
func (w *Param[T]) widen() {
	if w.format != kernel.Full {
		w.data, w.format = w.matrix().Widened().Data, kernel.Full
	}
}
