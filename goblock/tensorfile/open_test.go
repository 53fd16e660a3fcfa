package tensorfile_test

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/testenv"
)

// saved holds what testdata/generate.py wrote.
const saved = "testdata/saved"

func readJSON[T any](tb testing.TB, path string) (value T) {
	tb.Helper()
	text, err := os.ReadFile(path)
	require.NoError(tb, err)
	require.NoError(tb, json.Unmarshal(text, &value))
	return value
}

func expectedIn(tb testing.TB, folder string) map[string]map[string]string {
	return readJSON[map[string]map[string]string](tb, filepath.Join(folder, "expected.json"))
}

func savedBytes(tb testing.TB, name string) []byte {
	tb.Helper()
	data, err := os.ReadFile(filepath.Join(saved, name))
	require.NoError(tb, err)
	return data
}

func mustOpen(tb testing.TB, path string) *tensorfile.File {
	tb.Helper()
	file, err := tensorfile.Open(path)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, file.Close()) })
	return file
}

func openBytes(data []byte) (*tensorfile.File, error) {
	return tensorfile.OpenFS(fstest.MapFS{"file": {Data: data}}, "file")
}

func rawBytes(t *tensorfile.Tensor) ([]byte, error) {
	r, err := t.Reader()
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func encode(tb testing.TB, values any) []byte {
	data, err := binary.Append(nil, binary.LittleEndian, values)
	require.NoError(tb, err)
	return data
}

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data))[:12] }

// requireHolds compares tensors with the generator's summaries of them.
func requireHolds(t *testing.T, want map[string]string, tensors tensorfile.Tensors) {
	t.Helper()
	require.NotEmpty(t, want)
	require.Equal(t, slices.Sorted(maps.Keys(want)), tensors.Names())
	for name, stored := range tensors {
		values, valuesErr := tensorfile.Values[float64](stored)
		if reason, unreadable := strings.CutPrefix(want[name], "! "); unreadable {
			assert.ErrorContains(t, stored.Err(), reason, name)
			assert.ErrorContains(t, valuesErr, reason, name)
			continue
		}
		raw, err := rawBytes(stored)
		require.NoError(t, err, name)
		decoded := "-"
		if valuesErr == nil {
			decoded = digest(encode(t, values.Data))
		}
		assert.Equal(t, want[name], fmt.Sprint(stored.DType, " ", stored.Shape, " ", digest(raw), " ", decoded), name)
	}
}

func checkFolder(t *testing.T, folder string) {
	for name, want := range expectedIn(t, folder) {
		t.Run(name, func(t *testing.T) { requireHolds(t, want, mustOpen(t, filepath.Join(folder, name)).Tensors) })
	}
	assert.NoDirExists(t, "made-by-a-pickle")
}

func TestSavedFiles(t *testing.T) { checkFolder(t, saved) }

func TestFilesFromTheInstalledPyTorch(t *testing.T) {
	t.Parallel()
	folder := filepath.Join(t.TempDir(), "фай лы")
	log, err := exec.CommandContext(t.Context(), testenv.Python(t), "testdata/generate.py", folder).CombinedOutput()
	require.NoError(t, err, "%s", log)
	checkFolder(t, folder)
	assert.Equal(t, readJSON[any](t, saved+"/patterns.json"), readJSON[any](t, folder+"/patterns.json"))
}

func TestFormatIsToldByContent(t *testing.T) {
	for name, format := range map[string]tensorfile.Format{
		"views.pt": tensorfile.TorchZip, "views-legacy.pt": tensorfile.TorchLegacy, "script.pt": tensorfile.TorchScript,
		"dtypes.safetensors": tensorfile.Safetensors, "fortran.npy": tensorfile.Npy, "arrays.npz": tensorfile.Npz,
	} {
		file, err := openBytes(savedBytes(t, name))
		require.NoError(t, err, name)
		assert.Equal(t, format, file.Format)
	}
	// A header of this length starts with the bytes of a pickle.
	file, err := openBytes(safetensorsOf(fmt.Sprintf("%-640s", "{}"), 0))
	require.NoError(t, err)
	assert.Equal(t, tensorfile.Safetensors, file.Format)
}

// streamFS hides every method of its files but those of fs.File.
type streamFS struct{ fs.FS }

func (s streamFS) Open(name string) (fs.File, error) {
	file, err := s.FS.Open(name)
	return struct{ fs.File }{file}, err
}

func TestFileSystemWithoutRandomAccess(t *testing.T) {
	file, err := tensorfile.OpenFS(streamFS{os.DirFS(saved)}, "views.pt")
	require.NoError(t, err)
	requireHolds(t, expectedIn(t, saved)["views.pt"], file.Tensors)
}

func TestPython2OrderedDict(t *testing.T) {
	const weight = "ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nByteStorage\nU\x010U\x03cpuK\x02tQ\x8a\x00K\x02\x85K\x01\x85tR"
	file, err := openBytes(torchZip(t, "\x80\x02ccollections\nOrderedDict\n]](U\x01w"+weight+"ea\x85R.", "\x05\x06"))
	require.NoError(t, err)
	values, err := tensorfile.Values[int64](file.Tensors["w"])
	require.NoError(t, err)
	assert.Equal(t, tensor.Of([]int64{5, 6}, 2), values)
}

func TestEveryBitPattern(t *testing.T) {
	want := readJSON[map[string]string](t, saved+"/patterns.json")
	got := map[string]string{}
	digestOf := func(values []float32) string {
		for i, value := range values {
			if math.IsNaN(float64(value)) {
				values[i] = math.Float32frombits(0x7fc00000)
			}
		}
		return digest(encode(t, values))
	}
	var singles []float32
	for high := range uint32(1 << 16) {
		for _, low := range []uint32{0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff} {
			singles = append(singles, math.Float32frombits(high<<16|low))
		}
	}
	for name := range want {
		if narrow, isCast := strings.CutPrefix(name, "float32 to "); isCast {
			values, err := tensorfile.Values[float32](tensorfile.From(tensor.Of(singles, len(singles))).As(tensorfile.DType(narrow)))
			require.NoError(t, err)
			got[name] = digestOf(values.Data)
			continue
		}
		dtype := tensorfile.DType(name)
		values := make([]float32, 1<<dtype.Bits())
		var raw []byte
		for bits := range values {
			raw = append(raw, []byte{byte(bits), byte(bits >> 8)}[:dtype.Bits()/8]...)
		}
		require.NoError(t, tensorfile.Decode(values, raw, dtype))
		got[name] = digestOf(values)
	}
	assert.Len(t, got, 9)
	assert.Equal(t, want, got)
}
