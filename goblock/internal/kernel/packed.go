package kernel

import (
	"io"
	"math"
	"sync"
	"unsafe"

	"github.com/x448/float16"

	"github.com/torchparity/torchparity/goblock/tensor"
)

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

// Format says how the values of a Packed are stored.
type Format int

// The 16-bit formats lie in the same order as Full does, two to a float32. Widening them is exact.
const (
	Full Format = iota
	Float16
	BFloat16
)

// halfTile is Set.tile for at most tileRows rows, and a b in 16 bits. With tileRows rows it also leaves
// b, widened, in the panel wide. That costs little beside the arithmetic, and serves the rows after them.
// With one row it prefetches from further as well as from ahead.
type halfTile[T tensor.Float] func(rows, cols, depth int, c, a Matrix[T], aStep int, b, add, ahead, further, wide Matrix[T])

// KeepsHalves reports whether weights are best left in 16 bits, because this processor's tile widens them.
func KeepsHalves[T tensor.Float]() bool { return Sets[T]()[0].float16Tile != nil }

func (s *Set[T]) halfTile(f Format) halfTile[T] {
	if f == Float16 {
		return s.float16Tile
	}
	return s.bfloat16Tile
}

// rowBuffers spares a model's worth of matrices a buffer each.
var rowBuffers = sync.Pool{New: func() any { return new([]float32) }}

// ReadHalves packs a row-major matrix of 16-bit values, one panel at a time. T must be float32.
func ReadHalves[T tensor.Float](r io.Reader, f Format, out, in int) (Packed[T], error) {
	w, width := Packed[T]{Data: Alloc[T](PackedLen[T](out, in) / 2), Out: out, In: in, Format: f}, panelWidth[T]()
	buffer := rowBuffers.Get().(*[]float32)
	defer rowBuffers.Put(buffer)
	rows := viewAs[uint16](Grow(buffer, width*in/2))
	for first := 0; first < out; first += width {
		count := min(width, out-first)
		if _, err := io.ReadFull(r, viewAs[byte](rows[:count*in])); err != nil {
			return Packed[T]{}, err
		}
		clear(rows[count*in:])
		transposeHalves(w.halves(0, first), rows, width, in)
	}
	return w, nil
}

// transposeHalves takes four rows at a time, which makes a quarter as many stores.
func transposeHalves(dst, src []uint16, rows, cols int) {
	words, stride := viewAs[uint64](dst), rows/4
	for group := range stride {
		four := src[4*group*cols:]
		a, b, c, d := four[:cols], four[cols:][:cols], four[2*cols:][:cols], four[3*cols:][:cols]
		for i := range a {
			words[i*stride+group] = uint64(a[i]) | uint64(b[i])<<16 | uint64(c[i])<<32 | uint64(d[i])<<48
		}
	}
}

// Widened returns w in the format Full, which is a copy unless it is so already.
func (w Packed[T]) Widened() Packed[T] {
	if w.Format == Full {
		return w
	}
	wide := Packed[T]{Data: Alloc[T](PackedLen[T](w.Out, w.In)), Out: w.Out, In: w.In}
	w.widen(wide.Data, 0, 0)
	return wide
}

// halves is at for a 16-bit format. Its rows lie a panel's width apart.
func (w Packed[T]) halves(in, out int) []uint16 {
	width := panelWidth[T]()
	return viewAs[uint16](w.Data)[(out/width*w.In+in)*width+out%width:]
}

// widen fills dst with the values that lie from (in, out) on.
func (w Packed[T]) widen(dst []T, in, out int) {
	for i, bits := range w.halves(in, out)[:len(dst)] {
		dst[i] = T(w.Format.value(bits))
	}
}

func (f Format) value(bits uint16) float32 {
	if f == Float16 {
		return float16.Frombits(bits).Float32()
	}
	return math.Float32frombits(uint32(bits) << 16)
}

// multiplyHalves sets c = a·b + add, where b is depth × cols of 16-bit weights from (k, col) on.
func (j *productJob[T]) multiplyHalves(rows, cols, depth, k, col int, c, a, add Matrix[T], scratch []T) {
	width := panelWidth[T]()
	b, wide := Rows(viewAs[T](j.w.halves(k, col)), width/2), Rows(scratch, width)
	ahead, done := j.following(b, depth, rows), 0
	further := ahead
	if rows == 1 && len(b.Data) > depth*b.Stride*4/3 {
		// One row waits on memory, which serves three streams faster than two. So the tile prefetches
		// the last third of this part of the weights, and the middle third of the next.
		third, step := depth*b.Stride/3, ceilDiv(b.Stride, 3)
		ahead, further = Rows(b.Data[2*third:], step), Rows(b.Data[4*third:], step)
	}
	if tile := j.halfTile(j.w.Format); tile != nil {
		done = min(rows, tileRows)
		tile(done, cols, depth, c, a, j.aStep, b, add, ahead, further, wide)
	} else {
		j.w.widen(scratch[:depth*width], k, col)
	}
	if done < rows {
		j.tile(rows-done, cols, depth, c.At(done, 0), a.At(done, 0), j.aStep, wide, add.At(done, 0), ahead)
	}
}

// viewAs reinterprets memory.
func viewAs[To, From any](data []From) []To {
	bytes := uintptr(len(data)) * unsafe.Sizeof(data[0])
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(data))), bytes/unsafe.Sizeof(*new(To)))
}
