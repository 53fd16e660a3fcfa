package op

import (
	"io"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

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
