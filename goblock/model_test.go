package goblock_test

import (
	"math"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Agreement with PyTorch is tested in conformance/builtin. These tests hold what fixtures cannot show.

// scenario is a model with an input that uses all it takes.
type scenario struct {
	config goblock.Config
	in     goblock.Input[float64]
}

func hideSome(shape ...int) op.Mask[float64] {
	hide := tensor.New[bool](shape...)
	for i, value := range normal[float64](9, shape...).Data {
		hide.Data[i] = value > 0.8
	}
	return op.BoolMask[float64](hide)
}

func tokens(limit int, shape ...int) tensor.Tensor[int64] {
	ids := tensor.New[int64](shape...)
	for i := range ids.Data {
		ids.Data[i] = int64((i*i + 3*i) % limit)
	}
	return ids
}

func scenarios(batch, length, width int) map[string]scenario {
	const heads, memory = 4, 5
	sized := func(c goblock.Config) goblock.Config {
		c.DModel, c.Heads, c.FeedForward = width, heads, 2*width+3
		return c
	}
	decoder := goblock.Input[float64]{
		Tgt: normal[float64](1, length, batch, width), Causal: true, TgtPadding: hideSome(batch, length),
		MemoryMask: op.FloatMask(normal[float64](2, batch*heads, length, memory)), MemoryPadding: hideSome(batch, memory),
	}
	transformer := decoder
	decoder.Memory, transformer.Src = normal[float64](3, memory, batch, width), normal[float64](3, memory, batch, width)
	return map[string]scenario{
		"encoder": {
			sized(goblock.Config{Activation: goblock.GELU, NormFirst: true, BatchFirst: true, Dropout: 0.2}),
			goblock.Input[float64]{Src: normal[float64](1, batch, length, width), SrcMask: hideSome(length, length)},
		},
		"decoder":     {sized(goblock.Config{Kind: goblock.DecoderLayer, Activation: goblock.GELUTanh, Dropout: 0.1}), decoder},
		"transformer": {sized(goblock.Config{Kind: goblock.Transformer, Layers: 2, DecoderLayers: 1, FinalNorm: true, LayerScale: goblock.Scalar}), transformer},
		"mixtral": {
			sized(goblock.Config{
				Kind: goblock.GPT, Layers: 2, Vocab: 11, TieWeights: true, Positions: goblock.NoPositions, NormFirst: true, FinalNorm: true,
				RMSNorm: true, NoBias: true, Activation: goblock.SwiGLU, RoPE: goblock.Halves, KVHeads: 2, Experts: 3, ExpertsPerToken: 2,
			}),
			goblock.Input[float64]{Tokens: tokens(11, batch, length)},
		},
		"bert": {
			sized(goblock.Config{Kind: goblock.BERT, Layers: 1, Vocab: 7, Context: length, TokenTypes: 2, LayerScale: goblock.PerChannel}),
			goblock.Input[float64]{Tokens: tokens(7, batch, length), TokenTypes: tokens(2, batch, length), SrcPadding: hideSome(batch, length)},
		},
	}
}

// randomWeights leaves no weight at 0 or 1, and calls change on each tensor.
func randomWeights(change func(name string, values []float64)) goblock.Weights[float64] {
	seed := uint64(0)
	return goblock.Filled(func(w goblock.Parameter) []float64 {
		seed++
		values := normal[float64](seed, w.Shape...).Data
		for i := range values {
			values[i] /= math.Sqrt(float64(w.Shape[len(w.Shape)-1]))
		}
		if change != nil {
			change(w.Name, values)
		}
		return values
	})
}

func (s scenario) build(t *testing.T) *goblock.Model[float64] {
	model, err := goblock.Build(randomWeights(nil), s.config)
	require.NoError(t, err)
	return model
}

func forward[T tensor.Float](t *testing.T, model *goblock.Model[T], in goblock.Input[T]) tensor.Tensor[T] {
	t.Helper()
	out, err := model.Forward(in)
	require.NoError(t, err)
	return out
}

func withCores(t *testing.T, cores int) {
	before := runtime.GOMAXPROCS(cores)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func TestBitsDependOnNeitherThreadsNorMode(t *testing.T) {
	withCores(t, 5)
	for _, size := range [][3]int{{10, 9, 24}, {1, 200, 40}, {2, 7, 136}, {13, 61, 8}} {
		for name, s := range scenarios(size[0], size[1], size[2]) {
			model := s.build(t)
			want := forward(t, model, s.in)
			stages, err := model.Trace(s.in, nil)
			require.NoError(t, err)
			assert.True(t, slices.Equal(want.Data, stages[len(stages)-1].Data), "%s %v, traced", name, size)

			var wantGradients map[string]tensor.Tensor[float64]
			for _, threads := range []int{1, 2, 5} {
				p := newPass[float64](t, op.Options{Threads: threads})
				var y *op.Value[float64]
				for _, p.Record = range []bool{false, true} {
					y, err = model.Apply(p, s.in)
					require.NoError(t, err)
					assert.True(t, slices.Equal(want.Data, y.Data), "%s %v, %d threads", name, size, threads)
				}
				p.Backward(y, want.Data)
				if threads == 1 {
					wantGradients = model.Weights().Gradients(p)
				}
				for weight, gradient := range model.Weights().Gradients(p) {
					assert.True(t, slices.Equal(wantGradients[weight].Data, gradient.Data), "%s %v, %d threads, %s", name, size, threads, weight)
				}
			}
		}
	}
}

func TestOneModelServesManyGoroutines(t *testing.T) {
	withCores(t, 4)
	model := scenarios(1, 1, 32)["decoder"].build(t)
	var callers sync.WaitGroup
	for caller := range 6 {
		in := scenarios(1+caller, 40-5*caller, 32)["decoder"].in
		want := forward(t, model, in)
		callers.Go(func() {
			for range 10 {
				got, err := model.Forward(in)
				assert.NoError(t, err)
				assert.True(t, slices.Equal(want.Data, got.Data))
			}
		})
	}
	callers.Wait()
}

func TestUnbatchedInputIsABatchOfOne(t *testing.T) {
	for _, batchFirst := range []bool{false, true} {
		model := newModel[float64](t, goblock.Config{DModel: 8, Heads: 2, BatchFirst: batchFirst})
		x, batched := normal[float64](1, 5, 8), tensor.Shape{5, 1, 8}
		if batchFirst {
			batched = tensor.Shape{1, 5, 8}
		}
		alone := forward(t, model, goblock.Input[float64]{Src: x, SrcPadding: hideSome(5)})
		want := forward(t, model, goblock.Input[float64]{Src: tensor.Of(x.Data, batched...), SrcPadding: hideSome(1, 5)})
		assert.Equal(t, tensor.Of(want.Data, 5, 8), alone)
	}
}

func TestBadInputIsAnError(t *testing.T) {
	all := scenarios(2, 3, 8)
	type input = goblock.Input[float64]
	for _, c := range []struct {
		scenario string
		spoil    func(*input)
		message  string
	}{
		{"encoder", func(in *input) { in.Src = tensor.Tensor[float64]{} }, "src has shape [], and the model needs [batch, length, 8]"},
		{"encoder", func(in *input) { in.Src = normal[float64](1, 2, 3, 9) }, "src has shape [2, 3, 9]"},
		{"encoder", func(in *input) { in.Src = normal[float64](1, 0, 3, 8) }, "no size 0"},
		{"encoder", func(in *input) { in.Src.Data = in.Src.Data[1:] }, "needs 48 values, and the data has 47"},
		{"encoder", func(in *input) { in.SrcMask = hideSome(2, 3, 3) }, "src_mask has shape [2, 3, 3] and 18 values, and the model needs [3, 3] or [8, 3, 3]"},
		{"encoder", func(in *input) { in.SrcMask = op.BoolMask[float64](tensor.Of([]bool{true}, 3, 3)) }, "and 1 values"},
		{"encoder", func(in *input) { in.SrcPadding = hideSome(3, 2) }, "src_key_padding_mask has shape [3, 2]"},
		{"encoder", func(in *input) { in.TgtMask = hideSome(3, 3) }, "takes no TgtMask"},
		{"encoder", func(in *input) { in.Cache = new(goblock.Cache[float64]) }, "a cache needs Causal"},
		{"decoder", func(in *input) { in.Memory = tensor.Tensor[float64]{} }, "memory has shape []"},
		{"decoder", func(in *input) { in.Memory = normal[float64](1, 2, 5, 8) }, "their batches differ"},
		{"decoder", func(in *input) { in.MemoryMask = hideSome(5, 3) }, "memory_mask has shape [5, 3]"},
		{"transformer", func(in *input) { in.Memory = in.Src }, "takes no Memory"},
		{"mixtral", func(in *input) { in.Tokens = tensor.Of([]int64{1, 11}, 1, 2) }, "tokens[0 1] is 11, and the model knows 0 to 10"},
		{"bert", func(in *input) { in.TokenTypes = tokens(2, 3, 2) }, "token types have shape [3, 2]"},
		{"bert", func(in *input) { *in = input{Tokens: tokens(7, 4)} }, "4 tokens, and the model's context is 3"},
	} {
		in := all[c.scenario].in
		c.spoil(&in)
		_, err := all[c.scenario].build(t).Forward(in)
		assert.ErrorContains(t, err, c.message)
	}
}

func TestBadConfigIsAnError(t *testing.T) {
	for message, c := range map[string]goblock.Config{
		"DModel is 0":                      {Heads: 2},
		"does not divide into 3 heads":     {DModel: 8, Heads: 3},
		`Activation is "tanh"`:             {DModel: 8, Heads: 2, Activation: "tanh"},
		"Eps is NaN":                       {DModel: 8, Heads: 2, Eps: math.NaN()},
		"KVHeads must divide Heads":        {DModel: 8, Heads: 4, KVHeads: 3},
		"even width":                       {DModel: 6, Heads: 2, RoPE: goblock.Halves},
		"ExpertsPerToken is 0":             {DModel: 8, Heads: 2, Experts: 4},
		"FinalNorm need a stack":           {DModel: 8, Heads: 2, FinalNorm: true},
		"Layers must be at least 1":        {DModel: 8, Heads: 2, Kind: goblock.Encoder},
		"learned positions need a Context": {DModel: 8, Heads: 2, Kind: goblock.GPT, Layers: 1, Vocab: 5},
	} {
		_, err := goblock.New[float32](c, 1)
		assert.ErrorContains(t, err, message)
	}
}
