//go:build !race

package goblock_test

// The race detector allocates, and makes sync.Pool forget at random.

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func allocated(f func()) (objects, bytes uint64) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs, after.TotalAlloc - before.TotalAlloc
}

// testing.AllocsPerRun would hold the model to one thread.
func TestSteadyStateAllocatesNothing(t *testing.T) {
	withCores(t, 2)
	for _, batch := range []int{1, 4} {
		for name, s := range scenarios(batch, 24, 32) {
			model, out := s.build(t), tensor.Tensor[float64]{}
			fewest := uint64(1)
			for round := 0; round < 50 && fewest > 0; round++ { // the runtime's own threads and pools warm up too
				fewest, _ = allocated(func() {
					for range 5 {
						if err := model.ForwardInto(&out, s.in); err != nil {
							t.Fatal(err)
						}
					}
				})
			}
			assert.Zero(t, fewest, "%s, batch %d", name, batch)
		}
	}
}

func TestMemoryIsLinearInLengthAndFlatInDepth(t *testing.T) {
	bytes := func(layers, length int) float64 {
		model := newModel[float32](t, goblock.Config{Kind: goblock.Encoder, Layers: layers, DModel: 16, Heads: 1, FeedForward: 32})
		in := goblock.Input[float32]{Src: normal[float32](1, length, 1, 16), Causal: true}
		_, bytes := allocated(func() {
			_, err := model.Apply(newPass[float32](t, op.Options{Threads: 1}), in)
			require.NoError(t, err)
		})
		return float64(bytes)
	}
	assert.Less(t, bytes(1, 2000), 10*bytes(1, 200))
	assert.Less(t, bytes(32, 200), 1.1*bytes(8, 200))
}

func TestHalfWeightsLoadInAboutTheirOwnSize(t *testing.T) {
	if !op.KeepsHalves[float32]() {
		t.Skip("these kernels widen weights as they are loaded")
	}
	const out, in = 8192, 128
	raw := make([]byte, 2*out*in)
	weight := tensorfile.Encoded(tensorfile.BFloat16, tensor.Shape{out, in}, func() ([]byte, error) { return raw, nil })
	w := goblock.Stored[float32](tensorfile.Tensors{"weight": weight})
	_, bytes := allocated(func() { goblock.NewLinear(w, in, out, false) })
	require.NoError(t, w.Err())
	assert.InEpsilon(t, len(raw), bytes, 0.1)
}
