package kernel

import (
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestProducts(t *testing.T) { forEachSet(t, checkProducts[float32], checkProducts[float64]) }

func checkProducts[T tensor.Float](t *rapid.T, set *Set[T]) {
	// One size at a time is past every block's limit.
	limits := []int{14, 14, 140}
	limits[0] = max(limits[0], rapid.SampledFrom([]int{0, 140, 2*maxDepth + 100}).Draw(t, "large"))
	limits[2] = min(limits[2], 40_000/limits[0]+8)
	limits = rapid.Permutation(limits).Draw(t, "limits")
	rows, in, out := size(t, "rows", limits[0]), size(t, "in", limits[1]), size(t, "out", limits[2])
	x, weights, bias, dy, earlier := normals[T](t, rows*in), normals[T](t, out*in), normals[T](t, out), normals[T](t, rows*out), normals[T](t, rows*in)

	wantY, wantDX, wantDW, wantSums := make([]float64, rows*out), make([]float64, rows*in), make([]float64, out*in), make([]float64, out)
	for row := range rows {
		for o := range out {
			g := float64(dy[row*out+o])
			wantY[row*out+o], wantSums[o] = float64(bias[o]), wantSums[o]+g
			for i := range in {
				wantY[row*out+o] += float64(x[row*in+i]) * float64(weights[o*in+i])
				wantDX[row*in+i] += g * float64(weights[o*in+i])
				wantDW[o*in+i] += 2 * g * float64(x[row*in+i])
			}
			wantY[row*out+o] = max(wantY[row*out+o], 0)
		}
		for i := range in {
			wantDX[row*in+i] += float64(earlier[row*in+i])
		}
	}

	e := NewEngine(set, rapid.IntRange(1, 2).Draw(t, "threads"))
	packed := func() Packed[T] { return Packed[T]{guarded[T](t, PackedLen[T](out, in), true), out, in, Full} }
	w, dw, y, dx, sums := packed(), packed(), normals[T](t, rows*out), normals[T](t, rows*in), guarded[T](t, out, true)
	set.Pack(w, weights)
	e.Linear(rows, y, x, w, bias, set.ReLU, y)
	e.InputGradient(rows, dx, dy, w, earlier)
	e.WeightGradient(rows, dw, dy, x, nil)
	e.WeightGradient(rows, dw, dy, x, dw.Data)
	e.ColumnSums(rows, sums, dy)
	unpacked := slices.Clone(weights)
	set.Unpack(unpacked, dw)

	ulps := float64(16 + max(rows, in, out)/4) // a long sum may end far below its largest term
	agree(t, "y", wantY, y, ulps)
	agree(t, "dx", wantDX, dx, ulps)
	agree(t, "dw", wantDW, unpacked, ulps)
	agree(t, "sums", wantSums, sums, ulps)
}

// There are too few rows for threads to share them out, and their shares of the columns end inside panels.
func TestThreadsChangeNoBitOfAProduct(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(5))
	forEachSet(t, checkThreads[float32], checkThreads[float64])
}

func checkThreads[T tensor.Float](t *rapid.T, set *Set[T]) {
	rows, in, out := tileRows+size(t, "rows", 10), size(t, "in", 30), size(t, "out", 700)
	x, bias := normals[T](t, rows*in), normals[T](t, out)
	w := Packed[T]{Data: normals[T](t, PackedLen[T](out, in)), Out: out, In: in}
	product := func(threads int) []T {
		y := guarded[T](t, rows*out, true)
		NewEngine(set, threads).Linear(rows, y, x, w, bias, set.GELU, y)
		return y
	}
	require.Equal(t, product(1), product(rapid.IntRange(2, 5).Draw(t, "threads")))
}
