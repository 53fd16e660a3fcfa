package tensorfile

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestABigEndianHostIsRefused(t *testing.T) {
	bigEndianHost = true
	defer func() { bigEndianHost = false }()
	stored := From(tensor.New[float32](2))
	_, err := Values[float32](stored)
	assert.ErrorContains(t, err, "big-endian")
	assert.ErrorContains(t, Decode(make([]float32, 1), make([]byte, 4), Float32), "big-endian")
	assert.ErrorContains(t, Save(filepath.Join(t.TempDir(), "a"), Tensors{"a": stored}), "big-endian")
}
