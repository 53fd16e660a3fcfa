package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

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
	copyRows(j.length, j.width, j.dst.at(batch, head, 0), j.src.at(batch, head, 0))
}
