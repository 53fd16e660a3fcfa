package kernel

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePageBytes = 2 << 20

// adviseHugePages spares large matrices most of their address translations, where the system allows it.
func adviseHugePages(data []byte) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(data))) % hugePageBytes)
	if whole := (len(data) - skip) / hugePageBytes * hugePageBytes; whole > 0 {
		_ = unix.Madvise(data[skip:skip+whole], unix.MADV_HUGEPAGE) // only advice
	}
}
