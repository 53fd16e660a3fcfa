package tensorfile

import (
	"os"
	"syscall"
	"unsafe"
)

// prefault maps the pages of a new buffer in one call. Faulting them in one by one costs more than reading a cached file.
func prefault(buffer []byte) {
	const populateWrite = 23 // MADV_POPULATE_WRITE; a kernel before 5.14 refuses it, harmlessly
	if len(buffer) >= chunkBytes {
		toPage := -int(uintptr(unsafe.Pointer(&buffer[0]))) & (os.Getpagesize() - 1)
		_ = syscall.Madvise(buffer[toPage:], populateWrite)
	}
}
