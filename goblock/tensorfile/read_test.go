package tensorfile_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// counting returns 0, 1, 2, and so on.
func counting(shape ...int) tensor.Tensor[float32] {
	values := tensor.New[float32](shape...)
	for i := range values.Data {
		values.Data[i] = float32(i)
	}
	return values
}

// viewOfCounting is a torch.save file of one view of a counting storage, so that each value is its own position.
func viewOfCounting(tb testing.TB, length, offset int, shape, strides []int) []byte {
	tuple := func(values []int) string {
		var text strings.Builder
		for _, value := range values {
			fmt.Fprintf(&text, "I%d\n", value)
		}
		return "(" + text.String() + "t"
	}
	pickle := fmt.Sprintf("ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuI%d\ntQI%d\n%s%stR.",
		length, offset, tuple(shape), tuple(strides))
	return torchZip(tb, pickle, string(encode(tb, counting(length).Data)))
}

func checkView(t *testing.T, offset int, shape tensor.Shape, strides []int) {
	t.Helper()
	want := tensor.New[float32](shape...)
	for i := range want.Data {
		position, rest := offset, i
		for axis, size := range slices.Backward(shape) {
			position, rest = position+rest%size*strides[axis], rest/size
		}
		want.Data[i] = float32(position)
	}
	file, err := openBytes(viewOfCounting(t, int(slices.Max(want.Data))+1, offset, shape, strides))
	require.NoError(t, err)
	got, err := tensorfile.Values[float32](file.Tensors[tensorfile.Unnamed])
	require.NoError(t, err)
	require.True(t, slices.Equal(want.Data, got.Data), "offset %d, shape %v, strides %v", offset, shape, strides)
}

func TestAnyView(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		var shape, strides []int
		for range random.IntN(5) {
			shape, strides = append(shape, 1+random.IntN(7)), append(strides, random.IntN(1<<random.IntN(15)))
		}
		checkView(t, random.IntN(9), shape, strides)
	}
}

func TestViewsLargerThanOneBlock(t *testing.T) {
	checkView(t, 0, []int{2111, 2203}, []int{1, 2111})
	checkView(t, 3, []int{2, 4_300_001}, []int{1, 2}) // not even one row fits
}

func TestLargeTensorsAreReadInPiecesAndChecked(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(5))
	const length = 1_000_003
	for _, offset := range []int{0, 7} {
		checkView(t, offset, []int{length - offset}, []int{1})
		data := viewOfCounting(t, length, offset, []int{length - offset}, []int{1})
		for _, value := range []float32{2, length / 2, length - 1} {
			damaged := slices.Clone(data)
			damaged[bytes.LastIndex(data, encode(t, []float32{value - 1, value}))] ^= 1
			file, err := openBytes(damaged)
			require.NoError(t, err)
			_, err = tensorfile.Values[float64](file.Tensors[tensorfile.Unnamed])
			assert.ErrorContains(t, err, "checksum")
		}
	}
}

func TestFileTruncatedWhileOpen(t *testing.T) {
	path := filepath.Join(t.TempDir(), "large.safetensors")
	require.NoError(t, tensorfile.Save(path, tensorfile.Tensors{"w": tensorfile.From(counting(1000, 1000))}))
	stored := mustOpen(t, path).Tensors["w"]
	require.NoError(t, os.Truncate(path, 3_000_000))
	for _, view := range []*tensorfile.Tensor{stored, stored.Transposed(), stored.As(tensorfile.Float16)} {
		_, err := tensorfile.Values[float32](view)
		assert.ErrorContains(t, err, "truncated")
		_, err = rawBytes(view)
		assert.ErrorContains(t, err, "truncated")
	}
}

func TestConcurrentReads(t *testing.T) {
	file, want := mustOpen(t, saved+"/zip64-deflated.pt"), expectedIn(t, saved)["zip64-deflated.pt"]
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() { requireHolds(t, want, file.Tensors) })
	}
	group.Wait()
}

func TestConversions(t *testing.T) {
	floats := tensorfile.From(tensor.Of([]float64{0, -2, 0.1}, 3))
	bools, err := tensorfile.Values[bool](floats)
	require.NoError(t, err)
	assert.Equal(t, []bool{false, true, true}, bools.Data)

	rounded, err := tensorfile.Values[float64](floats.As(tensorfile.Float32).As(tensorfile.Float64))
	require.NoError(t, err)
	assert.Equal(t, []float64{0, -2, float64(float32(0.1))}, rounded.Data)

	mask := tensorfile.From(bools)
	assert.Same(t, mask, mask.As(tensorfile.Float32))
	_, err = tensorfile.Values[float32](floats.As(tensorfile.Int8))
	assert.ErrorContains(t, err, "cannot cast")

	for _, value := range []float64{0.5, math.NaN(), math.Inf(-1), 1 << 63} {
		_, err = tensorfile.Values[int64](tensorfile.From(tensor.Of([]float64{value}, 1)))
		assert.ErrorContains(t, err, "not an int64")
	}
	dtypes := mustOpen(t, saved+"/dtypes.pt").Tensors
	_, err = tensorfile.Values[int64](dtypes["uint64"])
	assert.ErrorContains(t, err, "not an int64")
	integers, err := tensorfile.Values[int64](dtypes["int64"])
	require.NoError(t, err)
	assert.Equal(t, []int64{math.MinInt64, 1, math.MaxInt64}, integers.Data)

	_, err = tensorfile.Values[float32](dtypes["absent"])
	assert.ErrorContains(t, err, "no such tensor")
	_, err = tensorfile.Values[float32](tensorfile.From(tensor.Of([]float32{1}, 2)))
	assert.ErrorContains(t, err, "needs 2 values")
}

func TestSharing(t *testing.T) {
	for _, name := range []string{"views.pt", "views-legacy.pt"} {
		views := mustOpen(t, filepath.Join(saved, name)).Tensors
		assert.True(t, tensorfile.SameStorage(views["base"], views["tied"].As(tensorfile.Float64)))
		assert.False(t, tensorfile.SameStorage(views["base"], views["row"]))
		assert.False(t, tensorfile.SameStorage(views["base"], nil))
		assert.Empty(t, cmp.Diff([]tensorfile.Overlap{
			{Names: []string{"base", "column", "diagonal", "element", "permuted", "row", "stepped", "tied", "windows"}, Elements: 120},
			{Names: []string{"broadcast"}, Elements: 3},
			{Names: []string{"channels_last"}, Elements: 12},
		}, views.Overlaps(), cmpopts.SortSlices(func(a, b tensorfile.Overlap) bool { return a.Names[0] < b.Names[0] })))
		apart := tensorfile.Tensors{"row": views["row"], "windows": views["windows"]}
		assert.Len(t, apart.Overlaps(), 2, "one storage, but no element in common")
	}
}

func TestCompareNames(t *testing.T) {
	ordered := []string{"a", "layers.1", "layers.1.w", "layers.2.w", "layers.10.w", "layers.12.w", "layers.100.w", "layers.norm", "z"}
	for i, a := range ordered {
		for j, b := range ordered {
			assert.Equal(t, i < j, tensorfile.CompareNames(a, b) < 0, "%s and %s", a, b)
		}
	}
}
