package tensorfile

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Limits on what a file may claim. Each is far above real files, and is checked before memory is allocated.
const (
	maxHeaderBytes   = 100_000_000 // a safetensors header, as in the format's own reader; an index; a zip directory
	maxNpyHeader     = 1 << 20
	maxPickleBytes   = 256 << 20
	maxPickleObjects = 8_000_000
	maxNesting       = 256
	maxTensors       = 1_000_000
	maxAxes          = 64
	maxTensorBytes   = 1 << 46

	// A broadcast view or a sparse tensor may hold this many times the bytes that it stores, or freeExpansion if that is more.
	maxExpansion  = 64
	freeExpansion = 1 << 30
	// Deflate cannot do better than this, so a zip entry that claims more is damaged.
	maxInflation = 1032
)

// ErrLimit is wrapped by the error for a file, or a tensor, that goes past one of the reader's limits.
var ErrLimit = errors.New("over the limit")

func overLimit(what string, size, limit int64) error {
	return fmt.Errorf("%s is %d, %w of %d", what, size, ErrLimit, limit)
}

// checkShape refuses a shape whose size cannot be computed with.
func checkShape(shape tensor.Shape) error {
	if len(shape) > maxAxes {
		return overLimit("the number of axes", int64(len(shape)), maxAxes)
	}
	elements := uint64(1)
	for _, size := range shape {
		if size < 0 {
			return fmt.Errorf("shape %v has a negative size", shape)
		}
		overflow, product := bits.Mul64(elements, uint64(max(size, 1)))
		if overflow != 0 || product > maxTensorBytes {
			return fmt.Errorf("shape %v is %w of %d elements", shape, ErrLimit, int64(maxTensorBytes))
		}
		elements = product
	}
	return nil
}
