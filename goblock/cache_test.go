package goblock_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestAnySplitGivesTheBitsOfOnePass(t *testing.T) {
	const length, batch, width = 230, 2, 16
	all, random := scenarios(batch, length, width), rand.New(rand.NewPCG(1, 1))
	ids, target, source := tokens(11, length), all["transformer"].in.Tgt, all["transformer"].in.Src
	learned := all["mixtral"]
	learned.config.Positions, learned.config.Context = goblock.Learned, length
	gpt := func(first, end int) goblock.Input[float64] {
		return goblock.Input[float64]{Tokens: tensor.Of(ids.Data[first:end], end-first)}
	}
	for _, c := range []struct {
		scenario
		piece func(first, end int) goblock.Input[float64]
	}{
		{all["mixtral"], gpt},
		{learned, gpt},
		{all["transformer"], func(first, end int) goblock.Input[float64] {
			in := goblock.Input[float64]{Tgt: tensor.Of(target.Data[first*batch*width:end*batch*width], end-first, batch, width), Causal: true}
			if first == 0 || end%2 == 0 { // later it is optional
				in.Src = source
			}
			return in
		}},
	} {
		model := c.build(t)
		want := forward(t, model, c.piece(0, length))
		for _, longest := range []int{1, 7, 70, 200} {
			var got []float64
			for cache := new(goblock.Cache[float64]); cache.Len() < length; {
				in := c.piece(cache.Len(), min(length, cache.Len()+1+random.IntN(longest)))
				in.Cache = cache
				got = append(got, forward(t, model, in).Data...)
			}
			assert.True(t, slices.Equal(want.Data, got), "%s in pieces of up to %d", c.config.Kind, longest)
		}
	}
}

func TestCacheRefusesWhatItDoesNotHold(t *testing.T) {
	s := scenarios(2, 3, 8)["decoder"]
	model := s.build(t)
	in := goblock.Input[float64]{Tgt: s.in.Tgt, Memory: s.in.Memory, Causal: true, Cache: new(goblock.Cache[float64])}
	forward(t, model, in)

	_, err := s.build(t).Forward(in)
	assert.ErrorContains(t, err, "another model")
	other := in
	other.Memory = normal[float64](5, in.Memory.Shape...)
	_, err = model.Forward(other)
	assert.ErrorContains(t, err, "another memory")
	other.Tgt = normal[float64](5, 3, 1, 8)
	_, err = model.Forward(other)
	assert.ErrorContains(t, err, "holds a batch of 2")
	p := newPass[float64](t, op.Options{})
	p.Record = true
	_, err = model.Apply(p, in)
	assert.ErrorContains(t, err, "gradients cannot be taken")
	assert.Equal(t, 3, in.Cache.Len(), "a refused call leaves the cache as it was")
}

func TestGenerateStopsAtTheContext(t *testing.T) {
	model := newModel[float32](t, goblock.Config{Kind: goblock.GPT, DModel: 8, Heads: 2, Layers: 1, Vocab: 9, Context: 6})
	out, err := model.Generate(tokens(9, 3), 4)
	require.NoError(t, err)
	assert.Equal(t, tensor.Shape{4}, out.Shape)
	_, err = model.Generate(tokens(9, 3), 5)
	assert.ErrorContains(t, err, "context is 6")
}

var tinyGPT = goblock.Config{Kind: goblock.GPT, DModel: 8, Heads: 2, FeedForward: 8, Layers: 2, Vocab: 7, Context: 8}

func TestACloneGoesOnAloneAndACopyIsRefused(t *testing.T) {
	model := newModel[float32](t, tinyGPT)
	feed := func(cache *goblock.Cache[float32], ids ...int64) ([]float32, error) {
		logits, err := model.Forward(goblock.Input[float32]{Tokens: tensor.Of(ids, len(ids)), Cache: cache})
		return logits.Data[max(0, len(logits.Data)-tinyGPT.Vocab):], err
	}
	var cache goblock.Cache[float32]
	_, err := feed(&cache, 1, 2, 3)
	require.NoError(t, err)
	copied, clone := cache, cache.Clone()
	for _, refused := range []*goblock.Cache[float32]{&copied, copied.Clone()} {
		_, err = feed(refused, 4)
		assert.ErrorContains(t, err, "use Clone")
	}
	for _, ids := range [][]int64{{1, 2, 3, 4}, {1, 2, 3, 5}, {1, 2, 3, 4, 6}, {1, 2, 3, 5, 6}} {
		got, err := feed(map[int64]*goblock.Cache[float32]{4: &cache, 5: clone}[ids[3]], ids[len(ids)-1])
		require.NoError(t, err)
		want, _ := feed(nil, ids...)
		assert.Equal(t, want, got, ids)
	}
	cache = copied // a step back that the shared keys did not take
	_, err = feed(&cache, 4)
	assert.ErrorContains(t, err, "use Clone")
}
