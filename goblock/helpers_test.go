package goblock_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func normal[T tensor.Float](seed uint64, shape ...int) tensor.Tensor[T] {
	random, t := rand.New(rand.NewPCG(seed, 0)), tensor.New[T](shape...)
	for i := range t.Data {
		t.Data[i] = T(random.NormFloat64())
	}
	return t
}

func newModel[T tensor.Float](tb testing.TB, c goblock.Config) *goblock.Model[T] {
	tb.Helper()
	model, err := goblock.New[T](c, 1)
	require.NoError(tb, err)
	return model
}

func newPass[T tensor.Float](tb testing.TB, options op.Options) *op.Pass[T] {
	tb.Helper()
	p, err := op.NewPass[T](options)
	require.NoError(tb, err)
	return p
}
