package tensorfile

import (
	"sync"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// ByRows returns a matrix whose rows are made as they are read, so that it is never whole in memory.
// fill is handed a row of zeros. It is called from several goroutines, and in any order.
func ByRows[T tensor.Element](rows, width int, fill func(row int, values []T)) *Tensor {
	t := &Tensor{DType: dtypeOf[T](), Shape: tensor.Shape{rows, width}}
	reader := &rowReader[T]{fill: fill, spare: sync.Pool{New: func() any { return new(make([]T, width)) }}}
	t.storage = &storage{data: reader, size: t.Bytes()}
	return t
}

type rowReader[T tensor.Element] struct {
	fill  func(row int, values []T)
	spare sync.Pool
}

func (r *rowReader[T]) ReadAt(p []byte, offset int64) (n int, _ error) {
	values := r.spare.Get().(*[]T)
	defer r.spare.Put(values)
	for raw := bytesOf(*values); n < len(p); {
		at := int(offset) + n
		clear(raw)
		r.fill(at/len(raw), *values)
		n += copy(p[n:], raw[at%len(raw):])
	}
	return n, nil
}
