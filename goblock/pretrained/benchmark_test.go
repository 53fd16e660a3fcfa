package pretrained_test

import (
	"crypto/sha256"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/pretrained"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// These time the language model in -folder.

func openReal(b *testing.B) *goblock.Model[float32] {
	if *realFolder == "" {
		b.Skip("give a model with -folder")
	}
	model, err := pretrained.Open[float32](*realFolder)
	require.NoError(b, err)
	return model
}

func counting(length int) tensor.Tensor[int64] {
	tokens := tensor.New[int64](1, length)
	for i := range tokens.Data {
		tokens.Data[i] = int64(i + 1)
	}
	return tokens
}

func BenchmarkOpen(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		openReal(b)
	}
}

func BenchmarkDecode(b *testing.B) {
	const count = 32
	model := openReal(b)
	for b.Loop() {
		_, err := model.Generate(counting(1), count)
		require.NoError(b, err)
	}
	b.ReportMetric(float64(count*b.N)/b.Elapsed().Seconds(), "tokens/s")
}

// BenchmarkPrefill logs a digest of the logits, by which two builds can be compared.
func BenchmarkPrefill(b *testing.B) {
	const length = 128
	model, logits, digest := openReal(b), tensor.Tensor[float32]{}, sha256.New()
	for b.Loop() {
		require.NoError(b, model.ForwardInto(&logits, goblock.Input[float32]{Tokens: counting(length)}))
	}
	b.ReportMetric(float64(length*b.N)/b.Elapsed().Seconds(), "tokens/s")
	require.NoError(b, binary.Write(digest, binary.LittleEndian, logits.Data))
	b.Logf("logits %.8x", digest.Sum(nil))
}
