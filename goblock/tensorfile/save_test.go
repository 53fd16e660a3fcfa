package tensorfile_test

import (
	"bytes"
	"context"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/testenv"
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

func TestEverySavedFileSurvivesSaving(t *testing.T) {
	for name, want := range expectedIn(t, saved) {
		tensors := mustOpen(t, filepath.Join(saved, name)).Tensors
		maps.DeleteFunc(tensors, func(_ string, t *tensorfile.Tensor) bool { return t.Savable() != nil })
		maps.DeleteFunc(want, func(_, summary string) bool { return summary[0] == '!' || strings.HasPrefix(summary, "complex128") })
		path := filepath.Join(t.TempDir(), "copy.safetensors")
		require.NoError(t, tensorfile.Save(path, tensors), name)
		requireHolds(t, want, mustOpen(t, path).Tensors)
	}
}

func TestPythonReadsWhatIsSaved(t *testing.T) {
	t.Parallel()
	const script = `
import sys, torch
from safetensors.torch import load_file
for original, copy in zip(sys.argv[1::2], sys.argv[2::2]):
    want, got = torch.load(original), load_file(copy)
    assert want.keys() == got.keys()
    for name in want:
        assert (want[name].dtype, want[name].shape, want[name].tolist()) == (got[name].dtype, got[name].shape, got[name].tolist()), name
`
	args := []string{"-c", script}
	for _, name := range []string{"dtypes.pt", "views.pt", "big-endian.pt"} {
		original, path := filepath.Join(saved, name), filepath.Join(t.TempDir(), "copy.safetensors")
		require.NoError(t, tensorfile.Save(path, mustOpen(t, original).Tensors))
		args = append(args, original, path)
	}
	log, err := exec.CommandContext(t.Context(), testenv.Python(t), args...).CombinedOutput()
	require.NoError(t, err, "%s", log)
}

func TestFailedSaveLeavesWhatWasThere(t *testing.T) {
	folder := t.TempDir()
	path := filepath.Join(folder, "model.safetensors")
	require.NoError(t, os.WriteFile(path, []byte("precious"), 0o600))
	good := tensorfile.From(counting(3))
	archive := viewOfCounting(t, 4, 0, []int{4}, []int{1})
	archive[bytes.Index(archive, encode(t, []float32{2, 3}))] ^= 1
	damaged, err := openBytes(archive)
	require.NoError(t, err)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()

	for cause, err := range map[string]error{
		"checksum":           tensorfile.Save(path, tensorfile.Tensors{"a": good, "b": damaged.Tensors[tensorfile.Unnamed]}),
		"cannot hold":        tensorfile.Save(path, tensorfile.Tensors{"__metadata__": good}),
		"no dtype for":       tensorfile.Save(path, tensorfile.Tensors{"a": mustOpen(t, saved+"/exotic.pt").Tensors["complex128"]}),
		"not a regular file": tensorfile.Save(folder, tensorfile.Tensors{"a": good}),
		"cannot write":       tensorfile.Save(filepath.Join(folder, "absent", "x"), tensorfile.Tensors{"a": good}),
		"context canceled":   tensorfile.SaveContext(cancelled, path, tensorfile.Tensors{"a": good}, tensorfile.SaveOptions{}),
	} {
		assert.ErrorContains(t, err, cause)
	}
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, "precious", string(content))
	entries, err := os.ReadDir(folder)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
}
