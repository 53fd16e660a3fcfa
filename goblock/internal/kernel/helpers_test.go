package kernel

import (
	"flag"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// TestMain seeds the property tests. Flags on the command line still win.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// forEachSet checks a property of every set that this processor has, in both types.
func forEachSet(t *testing.T, single func(*rapid.T, *Set[float32]), double func(*rapid.T, *Set[float64])) {
	for i, set := range Sets[float32]() {
		t.Run(set.Name+"/float32", rapid.MakeCheck(func(t *rapid.T) { single(t, set) }))
		t.Run(set.Name+"/float64", rapid.MakeCheck(func(t *rapid.T) { double(t, Sets[float64]()[i]) }))
	}
}

func epsilon[T tensor.Float]() float64 {
	if sizeOf[T]() == 4 {
		return 0x1p-23
	}
	return 0x1p-52
}

func generator(t *rapid.T) *rand.Rand {
	return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
}

// size is spread evenly, where rapid's own ranges favour small numbers.
func size(t *rapid.T, label string, limit int) int {
	n := 1 + generator(t).IntN(limit)
	if rapid.IntRange(0, 3).Draw(t, label+" is small") == 3 {
		n = 1 + n%min(limit, 9)
	}
	t.Logf("%s = %d", label, n)
	return n
}

// normals returns n values beside a guard page.
func normals[T tensor.Float](t *rapid.T, n int) []T {
	values, random := guarded[T](t, n, rapid.Bool().Draw(t, "at the end")), generator(t)
	for i := range values {
		values[i] = T(random.NormFloat64())
	}
	return values
}

// matrix returns random rows beside a guard page, with NaN in the gaps between them.
func matrix[T tensor.Float](t *rapid.T, rows, cols int) Matrix[T] {
	stride := cols + rapid.IntRange(0, 3).Draw(t, "gap")
	m := Rows(normals[T](t, (rows-1)*stride+cols), stride)
	for row := range rows - 1 {
		fill(m.Data[row*stride+cols:(row+1)*stride], T(math.NaN()))
	}
	return m
}

func (m Matrix[T]) clone() Matrix[T] { return Rows(slices.Clone(m.Data), m.Stride) }

// agree fails unless got is within ulps of the largest of want, and is NaN in just the same places.
func agree[T, W tensor.Float](t *rapid.T, name string, want []W, got []T, ulps float64) {
	t.Helper()
	largest := 1.0
	for _, value := range want {
		if magnitude := math.Abs(float64(value)); magnitude > largest && magnitude < 1e30 {
			largest = magnitude
		}
	}
	for i := range want {
		w, g := float64(want[i]), float64(got[i])
		if math.IsNaN(w) != math.IsNaN(g) || math.Abs(w-g) > ulps*epsilon[T]()*largest {
			t.Fatalf("%s[%d] is %v, want %v", name, i, g, w)
		}
	}
}
