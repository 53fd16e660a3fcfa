package tensorfile_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func TestSaveThenOpen(t *testing.T) {
	path := filepath.Join(t.TempDir(), "重み файл.safetensors")
	weight := tensorfile.From(tensor.Of([]float64{1, 2, 3, 4, 5, 0.1}, 2, 3))
	require.NoError(t, tensorfile.Save(path, tensorfile.Tensors{
		"weight": weight.As(tensorfile.Float32).Transposed(),
		"mask":   tensorfile.From(tensor.Of([]bool{true, false}, 2)),
		"scalar": tensorfile.From(tensor.Of([]int64{7})),
	}))
	file, err := tensorfile.Open(path)
	require.NoError(t, err)
	defer file.Close()
	require.Equal(t, []string{"mask", "scalar", "weight"}, file.Tensors.Names())
	values, err := tensorfile.Values[float32](file.Tensors["weight"])
	require.NoError(t, err)
	require.Equal(t, tensor.Of([]float32{1, 4, 2, 5, 3, 0.1}, 3, 2), values)
}
