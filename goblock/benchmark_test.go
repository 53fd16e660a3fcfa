package goblock_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// These are for profiling. `torchparity bench` compares with other engines.

func BenchmarkForward(b *testing.B)         { benchmarkLayers[float32](b, false) }
func BenchmarkForwardFloat64(b *testing.B)  { benchmarkLayers[float64](b, false) }
func BenchmarkForwardBackward(b *testing.B) { benchmarkLayers[float32](b, true) }

func benchmarkLayers[T tensor.Float](b *testing.B, backward bool) {
	for _, s := range []struct{ batch, length, width, heads, hidden int }{
		{1, 16, 64, 4, 256}, {8, 12, 64, 4, 256}, {2, 20, 512, 8, 2048}, {1, 128, 384, 12, 1536},
		{1, 128, 768, 12, 3072}, {8, 128, 768, 12, 3072}, {8, 512, 256, 8, 1024}, {1, 2048, 512, 8, 2048},
		{32, 16, 64, 4, 256},
	} {
		b.Run(fmt.Sprintf("%dx%dx%d", s.batch, s.length, s.width), func(b *testing.B) {
			model := newModel[T](b, goblock.Config{
				DModel: s.width, Heads: s.heads, FeedForward: s.hidden, Activation: goblock.GELU, NormFirst: true, BatchFirst: true,
			})
			in, p := goblock.Input[T]{Src: normal[T](1, s.batch, s.length, s.width)}, newPass[T](b, op.Options{})
			flops := 2 * s.batch * s.length * s.width * (4*s.width + 2*s.hidden + 2*s.length)
			if p.Record = backward; backward {
				flops *= 3
			}
			run := func() {
				y, err := model.Apply(p, in)
				if err != nil {
					b.Fatal(err)
				}
				if backward {
					p.Backward(y, in.Src.Data)
				}
			}
			run()
			for b.Loop() {
				run()
			}
			b.ReportMetric(float64(flops)*float64(b.N)/b.Elapsed().Seconds()/1e9, "GFLOP/s")
		})
	}
}

func BenchmarkGenerate(b *testing.B) {
	model := newModel[float32](b, goblock.Config{
		Kind: goblock.GPT, DModel: 768, Heads: 12, FeedForward: 3072, Layers: 12, Vocab: 50257, Context: 1024,
		Activation: goblock.GELUTanh, NormFirst: true, FinalNorm: true, TieWeights: true,
	})
	const count = 32
	for b.Loop() {
		_, err := model.Generate(tensor.Of([]int64{1}, 1), count)
		require.NoError(b, err)
	}
	b.ReportMetric(float64(4*count*model.Weights().Count()*b.N)/b.Elapsed().Seconds()/1e9, "GB/s")
}
