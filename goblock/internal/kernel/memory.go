package kernel

import (
	"unsafe"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Alloc returns n zeros that start on a cache line.
func Alloc[T tensor.Float](n int) []T {
	data := make([]T, n+lineWidth[T]())
	skip := int(-uintptr(unsafe.Pointer(&data[0]))%lineBytes) / sizeOf[T]()
	data = data[skip : skip+n : skip+n]
	adviseHugePages(unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), n*sizeOf[T]()))
	return data
}

// Grow makes *buffer hold n elements of no particular value, and reuses its memory if it can.
func Grow[T tensor.Float](buffer *[]T, n int) []T {
	if cap(*buffer) < n {
		*buffer = Alloc[T](n)
	}
	*buffer = (*buffer)[:n]
	return *buffer
}
