package tensorfile

import (
	"encoding/binary"
	"errors"
)

// checkHost refuses a machine on which the files' little-endian bytes cannot be taken as numbers in place.
func checkHost() error {
	if bigEndianHost {
		return errors.New("this machine is big-endian, and tensors are read and written only on little-endian ones")
	}
	return nil
}

var bigEndianHost = binary.NativeEndian.Uint16([]byte{1, 0}) != 1
