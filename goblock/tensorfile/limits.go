package tensorfile

import (
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Limits on what a file may claim. Each is far above real files, and is checked before memory is allocated.
// docs/files.md lists them.
const (
	maxHeaderBytes  = 100_000_000 // a safetensors header (the format's own limit), an index, a zip directory, all names
	maxNpyHeader    = 1 << 16
	maxPickleBytes  = 1 << 30
	maxPickleMemory = 512 << 20 // what its objects would take once built
	maxNesting      = 4096
	maxVisits       = 50_000_000 // shared objects are visited once per path to them
	maxTensors      = 1_000_000
	maxAxes         = 64
	maxElements     = min(1<<46, math.MaxInt/16) // so that a size in bytes is an int on a 32-bit machine too

	// A broadcast view, a sparse tensor or a compressed entry may grow by this factor, or to this size if that is more.
	maxExpansion, freeExpansion = 100, 256 << 20
	// The same for all of a file's tensors together, as any number of them may view one storage.
	maxFileExpansion, freeFileExpansion = 1000, 4 << 30
)

var (
	errLimit   = errors.New("over the limit")
	errSeveral = errors.New("it is several files in one")
)

func overLimit(what string, size uint64, limit int64) error {
	return fmt.Errorf("%s is %d, %w of %d", what, size, errLimit, limit)
}

func tooMany(what string, limit int) error {
	return fmt.Errorf("%s is %w of %d", what, errLimit, limit)
}

// checkShape refuses a shape whose size cannot be computed with.
func checkShape(shape tensor.Shape) error {
	if len(shape) > maxAxes {
		return overLimit("the number of axes", uint64(len(shape)), maxAxes)
	}
	elements := uint64(1)
	for _, size := range shape {
		if size < 0 {
			return fmt.Errorf("shape %v has a negative size", shape)
		}
		overflow, product := bits.Mul64(elements, uint64(max(size, 1)))
		if overflow != 0 || product > maxElements {
			return fmt.Errorf("shape %v is %w of %d elements", shape, errLimit, int64(maxElements))
		}
		elements = product
	}
	return nil
}

func checkExpansion(what string, expanded, stored int64) error {
	if limit := max(freeExpansion, maxExpansion*stored); expanded > limit {
		return fmt.Errorf("it is %s that expands from %d bytes to %d, %w of %d", what, stored, expanded, errLimit, limit)
	}
	return nil
}

func checkFileExpansion(tensors Tensors, fileBytes int64) error {
	limit := max(freeFileExpansion, maxFileExpansion*fileBytes)
	left := limit
	for _, t := range tensors {
		if t.unreadable == nil {
			left -= t.Bytes()
		}
		if left < 0 {
			return fmt.Errorf("its tensors expand from %d bytes to a size %w of %d", fileBytes, errLimit, limit)
		}
	}
	return nil
}

// corrupted blames the file for an error in reading one of its parts, unless the error is nil or already gives the cause.
func corrupted(part string, err error) error {
	if err == nil || errors.Is(err, errLimit) || errors.Is(err, errSeveral) || errors.Is(err, errTruncated) || errors.Is(err, errChecksum) {
		return err
	}
	return fmt.Errorf("%s is corrupted: %w", part, err)
}
