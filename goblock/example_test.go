package goblock_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// From a file that torch.save wrote to an output.
func Example() {
	layer, err := goblock.Open[float32]("testdata/layer.pt", goblock.Config{
		DModel: 8, Heads: 2, FeedForward: 16, Activation: goblock.GELU, NormFirst: true, BatchFirst: true,
	})
	check(err)
	x := tensor.Of([]float32{1, 2, 3, 4, 5, 6, 7, 8, 8, 6, 4, 2, 0, 0, 1, 1}, 1, 2, 8)
	y, err := layer.Forward(goblock.Input[float32]{Src: x, Causal: true})
	check(err)
	fmt.Printf("%v %.3f\n", y.Shape, y.Data[8:])
	// Output: [1, 2, 8] [7.835 5.418 3.647 2.091 -0.572 -0.078 1.178 0.641]
}

// Attention weights are stages.
func ExampleModel_Trace() {
	layer, err := goblock.New[float64](goblock.Config{Kind: goblock.DecoderLayer, DModel: 8, Heads: 2}, 1)
	check(err)
	stages, err := layer.Trace(goblock.Input[float64]{
		Tgt: tensor.New[float64](3, 1, 8), Memory: tensor.New[float64](4, 1, 8),
		MemoryPadding: op.BoolMask[float64](tensor.Of([]bool{false, false, true, true}, 1, 4)),
	}, func(stage string) bool { return strings.HasSuffix(stage, ".weights") })
	check(err)
	for _, stage := range stages {
		fmt.Println(stage.Name, stage.Shape)
	}
	fmt.Println(stages[1].Data[:4])
	// Output:
	// self_attn.weights [1, 2, 3, 3]
	// multihead_attn.weights [1, 2, 3, 4]
	// output [3, 1, 8]
	// [0.5 0.5 0 0]
}

// A GPT learns to count, and then goes on from a prompt.
func ExampleAdam() {
	model, err := goblock.New[float32](goblock.Config{
		Kind: goblock.GPT, DModel: 16, Heads: 2, FeedForward: 32, Layers: 1, Vocab: 8, Context: 8, NormFirst: true, FinalNorm: true,
	}, 1)
	check(err)
	p, err := op.NewPass[float32](op.Options{})
	check(err)
	p.Training, p.Record = true, true
	adam := goblock.NewAdamW(model.Weights(), 1e-2)
	adam.Schedule = goblock.LinearWarmup(5)

	text := []int64{0, 1, 2, 3, 4, 5, 6, 7}
	for range 50 {
		logits, err := model.Apply(p, goblock.Input[float32]{Tokens: tensor.Of(text[:7], 1, 7)})
		check(err)
		loss, err := p.CrossEntropy(logits, text[1:], 0, op.IgnoreIndex)
		check(err)
		p.Backward(loss, nil)
		check(adam.Step(p))
	}

	next, err := model.Generate(tensor.Of(text[:2], 2), 5)
	check(err)
	fmt.Println(next.Data)
	// Output: [2 3 4 5 6]
}

// A sequence goes through a cache piece by piece.
func ExampleCache() {
	layer, err := goblock.New[float32](goblock.Config{DModel: 8, Heads: 2, RoPE: goblock.Halves}, 1)
	check(err)
	cache := new(goblock.Cache[float32])
	for _, length := range []int{5, 1, 1} {
		y, err := layer.Forward(goblock.Input[float32]{Src: tensor.New[float32](length, 8), Causal: true, Cache: cache})
		check(err)
		fmt.Println(y.Shape, cache.Len())
	}
	// Output:
	// [5, 8] 5
	// [1, 8] 6
	// [1, 8] 7
}

// Layers make up other architectures: here attention and the feed-forward network run side by side.
func ExampleWeights() {
	w, c := goblock.Random[float32](1), goblock.Config{DModel: 8, Heads: 2, FeedForward: 16}
	norm, attention, mlp := goblock.NewNorm(w.At("norm"), c), goblock.NewAttention(w.At("attn"), c), goblock.NewFeedForward(w.At("mlp"), c)
	check(w.Err())

	p, err := op.NewPass[float32](op.Options{})
	check(err)
	x := p.Input("x", op.Layout{Batch: 2, Length: 3, BatchFirst: true}, make([]float32, 2*3*8))
	h := norm.Apply(p, x)
	y := p.Add(x, p.Add(attention.Self(p, h, op.Masks[float32]{Causal: true}, nil), mlp.Apply(p, h)))
	fmt.Println(y.Tensor().Shape, w.Count(), w.Parameters()[2])
	// Output: [2, 3, 8] 584 {attn.in_proj_weight [24, 8]}
}

func ExampleCache_Clone() {
	model, err := goblock.New[float32](goblock.Config{Kind: goblock.GPT, DModel: 8, Heads: 2, Layers: 1, Vocab: 5, Context: 4}, 1)
	check(err)
	prompt := new(goblock.Cache[float32])
	_, err = model.Forward(goblock.Input[float32]{Tokens: tensor.Of([]int64{1, 2}, 2), Cache: prompt})
	check(err)
	for _, token := range []int64{3, 4} {
		beam := prompt.Clone()
		_, err = model.Forward(goblock.Input[float32]{Tokens: tensor.Of([]int64{token}, 1), Cache: beam})
		check(err)
		fmt.Println(prompt.Len(), beam.Len())
	}
	// Output:
	// 2 3
	// 2 3
}
