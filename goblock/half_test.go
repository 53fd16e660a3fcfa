package goblock_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// twins loads the same rounded weights twice: stored in dtype, and stored in T.
func twins[T tensor.Float](t *testing.T, c goblock.Config, dtype tensorfile.DType) (half, full *goblock.Model[T]) {
	halves, widened := tensorfile.Tensors{}, tensorfile.Tensors{}
	for name, weight := range newModel[T](t, c).Weights().StateDict() {
		halves[name] = tensorfile.From(weight).As(dtype)
		values, err := tensorfile.Values[T](halves[name])
		require.NoError(t, err)
		widened[name] = tensorfile.From(values)
	}
	half, err := goblock.Load[T](halves, c)
	require.NoError(t, err)
	full, err = goblock.Load[T](widened, c)
	require.NoError(t, err)
	return half, full
}

func TestHalfWeightsRunAndTrainAsWidenedOnesDo(t *testing.T) {
	for _, dtype := range []tensorfile.DType{tensorfile.Float16, tensorfile.BFloat16} {
		for _, kernels := range op.Kernels() {
			t.Run(fmt.Sprint(dtype, "/", kernels), func(t *testing.T) {
				checkTwins[float32](t, dtype, kernels)
				checkTwins[float64](t, dtype, kernels)
			})
		}
	}
}

func checkTwins[T tensor.Float](t *testing.T, dtype tensorfile.DType, kernels string) {
	half, full := twins[T](t, goblock.Config{
		Kind: goblock.GPT, DModel: 18, Heads: 3, FeedForward: 67, Layers: 1, Vocab: 71, Context: 9, TieWeights: true,
	}, dtype)
	history := func(model *goblock.Model[T]) (seen []any) {
		p, adam := newPass[T](t, op.Options{Kernels: kernels}), goblock.NewAdamW(model.Weights(), 1e-3)
		generated, err := model.GenerateOn(p, tokens(71, 3), 4)
		require.NoError(t, err)
		seen = append(seen, generated, model.Weights().StateDict())
		p.Record = true
		for range 2 {
			logits, err := model.Apply(p, goblock.Input[T]{Tokens: tokens(71, 2, 9)})
			require.NoError(t, err)
			p.Backward(logits, logits.Data)
			require.NoError(t, adam.Step(p))
			seen = append(seen, logits.Tensor(), model.Weights().Gradients(p), model.Weights().StateDict())
		}
		return seen
	}
	assert.Equal(t, history(full), history(half))
}

func TestEveryHalfValueIsWidenedExactly(t *testing.T) {
	const count = 1 << 16
	var raw []byte
	for bits := range count {
		raw = append(raw, byte(bits), byte(bits>>8))
	}
	for _, dtype := range []tensorfile.DType{tensorfile.Float16, tensorfile.BFloat16} {
		weight := tensorfile.Encoded(dtype, tensor.Shape{count, 1}, func() ([]byte, error) { return raw, nil })
		want, err := tensorfile.Values[float32](weight)
		require.NoError(t, err)
		w := goblock.Stored[float32](tensorfile.Tensors{"weight": weight})
		linear := goblock.NewLinear(w, 1, count, false)
		require.NoError(t, w.Err())
		for _, kernels := range op.Kernels() {
			p := newPass[float32](t, op.Options{Kernels: kernels})
			for bits, got := range linear.Apply(p, p.Input("x", op.Layout{Batch: 1, Length: 1}, []float32{1})).Data {
				if got != want.Data[bits] && (!math.IsNaN(float64(got)) || !math.IsNaN(float64(want.Data[bits]))) {
					t.Fatalf("%s on %s: %#x gives %v, want %v", dtype, kernels, bits, got, want.Data[bits])
				}
			}
		}
	}
}
