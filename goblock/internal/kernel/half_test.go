package kernel

import (
	"bytes"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/x448/float16"
	"pgregory.net/rapid"
)

func TestHalvesGiveTheBitsOfWidenedWeights(t *testing.T) {
	for _, set := range Sets[float32]() {
		t.Run(set.Name, rapid.MakeCheck(func(t *rapid.T) { checkHalves(t, set) }))
	}
}

func checkHalves(t *rapid.T, set *Set[float32]) {
	// One size at a time is past every block's limit.
	limits := rapid.SampledFrom([][3]int{{15, 70, 140}, {8, 2*maxDepth + 100, 20}, {8, 20, maxDepth + 100}, {maxBlockRows + 50, 9, 70}}).Draw(t, "limits")
	rows, in, out := size(t, "rows", limits[0]), size(t, "in", limits[1]), size(t, "out", limits[2])
	format := rapid.SampledFrom([]Format{Float16, BFloat16}).Draw(t, "format")
	values, halves := normals[float32](t, out*in), make([]uint16, out*in)
	for i, value := range values {
		if halves[i] = uint16(math.Float32bits(value) >> 16); format == Float16 {
			halves[i] = float16.Fromfloat32(value).Bits()
		}
		values[i] = format.value(halves[i])
	}
	full := Packed[float32]{Data: Alloc[float32](PackedLen[float32](out, in)), Out: out, In: in}
	set.Pack(full, values)
	half, err := ReadHalves[float32](bytes.NewReader(viewAs[byte](halves)), format, out, in)
	require.NoError(t, err)
	half.Data = append(guarded[float32](t, len(half.Data), true)[:0], half.Data...)
	require.Equal(t, full, half.Widened())

	x, bias, dy := normals[float32](t, rows*in), normals[float32](t, out), normals[float32](t, rows*out)
	e := NewEngine(set, rapid.IntRange(1, 2).Draw(t, "threads"))
	results := func(w Packed[float32]) [][]uint32 {
		y, dx, row := guarded[float32](t, rows*out, true), guarded[float32](t, rows*in, true), make([]float32, in)
		e.Linear(rows, y, x, w, bias, set.ReLU, y)
		e.InputGradient(rows, dx, dy, w, nil)
		w.Row(row, out-1, 3)
		return [][]uint32{viewAs[uint32](y), viewAs[uint32](dx), viewAs[uint32](row)}
	}
	require.Equal(t, results(full), results(half))
}
