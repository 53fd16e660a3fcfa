package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

// Packed holds a weight matrix of PyTorch's shape (Out, In) as the register tile reads it: in
// panels of 256 bytes' worth of outputs, each panel one input after another. The last is padded
// with zeros. The layout is the same for every Set, and gradients and optimiser state share it,
// so there is no second copy to go stale.
type Packed[T tensor.Float] struct {
	Data    []T
	Out, In int
	Format  Format // only weights may be other than Full
}

// PackedLen returns the length of a Packed's data.
func PackedLen[T tensor.Float](out, in int) int { return roundUp(out, panelWidth[T]()) * in }

// at returns the view, inputs by outputs, from (in, out) to the end of that panel.
func (w Packed[T]) at(in, out int) Matrix[T] {
	width := panelWidth[T]()
	return Rows(w.Data[out/width*width*w.In:], width).At(in, out%width)
}

// Pack fills w from row-major values.
func (s *Set[T]) Pack(w Packed[T], values []T) {
	for out := 0; out < w.Out; out += panelWidth[T]() {
		s.transpose(min(panelWidth[T](), w.Out-out), w.In, w.at(0, out), Rows(values, w.In).At(out, 0))
	}
}

// Unpack writes w to row-major values.
func (s *Set[T]) Unpack(values []T, w Packed[T]) {
	w = w.Widened()
	for out := 0; out < w.Out; out += panelWidth[T]() {
		s.transpose(w.In, min(panelWidth[T](), w.Out-out), Rows(values, w.In).At(out, 0), w.at(0, out))
	}
}

// Row sets dst to scale times the weights of one output.
func (w Packed[T]) Row(dst []T, out int, scale T) {
	if w.Format != Full {
		column := w.halves(0, out)
		for i := range dst {
			dst[i] = scale * T(w.Format.value(column[i*panelWidth[T]()]))
		}
		return
	}
	column := w.at(0, out)
	for i := range dst {
		dst[i] = scale * column.Data[i*column.Stride]
	}
}

// AddToRow adds scale times values to the weights of one output.
func (w Packed[T]) AddToRow(out int, values []T, scale T) {
	column := w.at(0, out)
	for i, value := range values {
		column.Data[i*column.Stride] += scale * value
	}
}
