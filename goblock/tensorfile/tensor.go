// Package tensorfile reads the files that PyTorch and NumPy users save, and writes safetensors.
//
// [Open] tells the format by content: torch.save (zip or legacy), TorchScript, safetensors, npy, npz,
// or an index or folder of shards. It reads only the list of tensors; [Values] reads one tensor's data.
// Nothing in a file is ever executed.
package tensorfile

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Tensor describes stored data, which is read on demand. It is safe for concurrent reads.
type Tensor struct {
	DType DType
	Shape tensor.Shape

	// A tensor is a view of a storage, a cast of another tensor, computed from other tensors, or unreadable.
	storage    *storage
	offset     int64 // in bytes
	strides    []int // in elements; nil when row-major
	castFrom   *Tensor
	compute    func() ([]byte, error)
	unreadable error

	incidental bool
}

// Tensors holds tensors by dotted path, such as "model.layers.0.norm1.weight".
type Tensors map[string]*Tensor

// Names returns the paths in sorted order.
func (ts Tensors) Names() []string { return slices.Sorted(maps.Keys(ts)) }

// CompareNames orders paths for people to read, with "layers.2" before "layers.10".
func CompareNames(a, b string) int {
	common := 0
	for common < len(a) && common < len(b) && a[common] == b[common] {
		common++
	}
	inNumber := common > 0 && leadingDigits(a[common-1:]) > 0
	if digitsA, digitsB := leadingDigits(a[common:]), leadingDigits(b[common:]); digitsA != digitsB && (inNumber || digitsA > 0 && digitsB > 0) {
		return digitsA - digitsB
	}
	return strings.Compare(a[common:], b[common:])
}

func leadingDigits(text string) int { return len(text) - len(strings.TrimLeft(text, "0123456789")) }

// Under returns the tensors below a prefix, with the prefix removed. The prefix's final dot is optional.
func (ts Tensors) Under(prefix string) Tensors {
	if prefix != "" && !strings.HasSuffix(prefix, ".") {
		prefix += "."
	}
	below := Tensors{}
	for name, t := range ts {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			below[rest] = t
		}
	}
	return below
}

// From wraps data in memory, without copying it.
func From[T tensor.Element](t tensor.Tensor[T]) *Tensor {
	data := bytesOf(t.Data)
	return &Tensor{
		DType:      dtypeOf[T](),
		Shape:      slices.Clone(t.Shape),
		storage:    &storage{data: bytes.NewReader(data), size: int64(len(data))},
		unreadable: t.Validate(),
	}
}

// Computed returns a tensor whose values are made each time that they are read, and so take no memory in between.
func Computed[T tensor.Element](shape tensor.Shape, values func() tensor.Tensor[T]) *Tensor {
	return Encoded(dtypeOf[T](), shape, func() ([]byte, error) { return bytesOf(values().Data), nil })
}

// Encoded is Computed for values of any dtype, as the bytes that [Tensor.Reader] would give.
func Encoded(dtype DType, shape tensor.Shape, data func() ([]byte, error)) *Tensor {
	return &Tensor{DType: dtype, Shape: slices.Clone(shape), compute: data}
}

// Stored returns a tensor whose row-major, little-endian values are all of data, for a reader of another format.
func Stored(dtype DType, shape tensor.Shape, data *io.SectionReader) *Tensor {
	return &Tensor{DType: dtype, Shape: slices.Clone(shape), storage: &storage{data: data, size: data.Size()}}
}

// Unreadable returns a tensor that can be listed, and whose [Tensor.Err] is why.
func Unreadable(dtype DType, shape tensor.Shape, why error) *Tensor {
	return &Tensor{DType: dtype, Shape: slices.Clone(shape), unreadable: why}
}

// As returns t cast to float16, bfloat16, float32 or float64, rounding as PyTorch does when the data is read.
// A tensor that does not hold floats, such as a bool mask, is returned as it is.
func (t *Tensor) As(dtype DType) *Tensor {
	if dtype == t.DType || !t.DType.IsFloat() {
		return t
	}
	if t.castFrom != nil && t.DType.holds(t.castFrom.DType) {
		return t.castFrom.As(dtype)
	}
	return &Tensor{DType: dtype, Shape: t.Shape, castFrom: t, unreadable: t.unreadable}
}

// Transposed returns a view of t with its last two axes exchanged. Below two axes it returns t.
func (t *Tensor) Transposed() *Tensor {
	last := len(t.Shape) - 1
	if last < 1 {
		return t
	}
	view := *t
	view.Shape, view.strides = slices.Clone(t.Shape), slices.Clone(t.strides)
	if view.strides == nil {
		view.strides = rowMajorStrides(t.Shape)
	}
	view.Shape[last-1], view.Shape[last] = view.Shape[last], view.Shape[last-1]
	view.strides[last-1], view.strides[last] = view.strides[last], view.strides[last-1]
	if t.castFrom != nil {
		view.castFrom = t.castFrom.Transposed()
	}
	return &view
}

// Bytes returns the size of the tensor's values, written out in row-major order.
func (t *Tensor) Bytes() int64 { return int64(t.Shape.Len()) * int64(t.DType.Bits()) / 8 }

// ErrNoValues is what [Tensor.Err] gives for a tensor that was saved from the meta device.
var ErrNoValues = errors.New("it was saved from the meta device, so it has a shape and no values")

// Err says why the tensor's values cannot be read. It is nil for most tensors.
// Damage to the data is found only by reading it.
func (t *Tensor) Err() error { return t.unreadable }

// Incidental reports whether a pickle holds the tensor beside its weights and not as one: as a plain attribute
// of a module or a tensor, as bytes, or as a NumPy value that is not called a weight or a bias.
func (t *Tensor) Incidental() bool { return t.uncast().incidental }

// SameStorage reports whether two tensors are tied: the same view of the same stored data.
func SameStorage(a, b *Tensor) bool {
	if a == nil || b == nil {
		return false
	}
	a, b = a.uncast(), b.uncast()
	return a == b || a.storage != nil && a.storage == b.storage && a.DType == b.DType &&
		a.offset == b.offset && a.Shape.Equal(b.Shape) && slices.Equal(a.strides, b.strides)
}

func (t *Tensor) uncast() *Tensor {
	for t.castFrom != nil {
		t = t.castFrom
	}
	return t
}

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
