//go:build !unix

package kernel

import (
	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/goblock/tensor"
)

func guarded[T tensor.Float](_ *rapid.T, n int, _ bool) []T { return make([]T, n) }
