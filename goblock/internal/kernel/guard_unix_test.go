//go:build unix

package kernel

import (
	"os"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// guarded returns n elements right before, or right after, a page that faults when touched.
func guarded[T tensor.Float](t *rapid.T, n int, atEnd bool) []T {
	page, size := os.Getpagesize(), n*sizeOf[T]()
	usable := roundUp(size, page)
	memory, err := unix.Mmap(-1, 0, usable+2*page, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	require.NoError(t, unix.Mprotect(memory[page:page+usable], unix.PROT_READ|unix.PROT_WRITE))
	start := page
	if atEnd {
		start += usable - size
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&memory[start])), n)
}
