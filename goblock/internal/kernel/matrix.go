package kernel

import (
	"unsafe"

	"github.com/torchparity/torchparity/goblock/tensor"
)

const (
	lineBytes  = 64  // a cache line, and the widest vector
	panelBytes = 256 // a row of a panel, and of the widest register tile
	tileRows   = 6   // the height of a register tile
)

// Matrix is a view of rows that lie Stride elements apart. A stride of 0 repeats one row,
// and the zero Matrix is an absent operand.
type Matrix[T tensor.Float] struct {
	Data   []T
	Stride int
}

// Rows views data as rows that lie stride elements apart.
func Rows[T tensor.Float](data []T, stride int) Matrix[T] { return Matrix[T]{data, stride} }

// Repeated views one row as if it were every row.
func Repeated[T tensor.Float](row []T) Matrix[T] { return Matrix[T]{Data: row} }

// At returns the view that starts at (row, col). An absent matrix stays absent.
func (m Matrix[T]) At(row, col int) Matrix[T] {
	if m.Data != nil {
		m.Data = m.Data[row*m.Stride+col:]
	}
	return m
}

func (m Matrix[T]) row(row, cols int) []T { return m.Data[row*m.Stride:][:cols] }

func sizeOf[T tensor.Float]() int     { return int(unsafe.Sizeof(T(0))) }
func lineWidth[T tensor.Float]() int  { return lineBytes / sizeOf[T]() }
func panelWidth[T tensor.Float]() int { return panelBytes / sizeOf[T]() }

func ceilDiv(n, unit int) int { return (n + unit - 1) / unit }
func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

func fill[T tensor.Float](values []T, value T) {
	for i := range values {
		values[i] = value
	}
}

// Heads is a view of shape (batch, heads, length, width), with a stride for each of the first three.
type Heads[T tensor.Float] struct {
	Data                               []T
	BatchStride, HeadStride, RowStride int
}

// Dense views data in row-major order, with room for length rows in each head.
func Dense[T tensor.Float](data []T, heads, length, width int) Heads[T] {
	return Heads[T]{data, heads * length * width, length * width, width}
}

// From returns the view that starts at a later row of every head.
func (h Heads[T]) From(row int) Heads[T] {
	h.Data = h.Data[row*h.RowStride:]
	return h
}

func (h Heads[T]) at(batch, head, row int) Matrix[T] {
	return Rows(h.Data[batch*h.BatchStride+head*h.HeadStride+row*h.RowStride:], h.RowStride)
}

type copyJob[T tensor.Float] struct {
	dst, src             Heads[T]
	heads, length, width int
}

// CopyHeads copies between two views of the same shape.
func (e *Engine[T]) CopyHeads(dst, src Heads[T], batch, heads, length, width int) {
	e.copies = copyJob[T]{dst, src, heads, length, width}
	e.team.run(&e.copies, batch*heads, batch*heads*length*width/2)
}

func (j *copyJob[T]) Do(task, _ int) {
	batch, head := task/j.heads, task%j.heads
	dst, src := j.dst.at(batch, head, 0), j.src.at(batch, head, 0)
	for row := range j.length {
		copy(dst.row(row, j.width), src.row(row, j.width))
	}
}
