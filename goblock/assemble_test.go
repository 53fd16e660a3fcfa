package goblock_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// A stack whose first layer is dense, and whose second is a mixture of experts.
func ExampleAssemble() {
	c := goblock.Config{Kind: goblock.Encoder, Layers: 2, DModel: 8, Heads: 2, FeedForward: 16}
	description := c.Model()
	c.Experts, c.ExpertsPerToken = 4, 2
	description.Body.Blocks[1] = c.Model().Body.Blocks[1]

	model, err := goblock.Assemble(goblock.Random[float32](1), description)
	check(err)
	for _, p := range model.Architecture().Params() {
		if p.Role == arch.Router && !p.Bias {
			fmt.Println(p.Path, p.Shape)
		}
	}
	// Output: layers.1.router.weight [4, 8]
}

var described = []goblock.Config{
	{Kind: goblock.Transformer, Layers: 2, DecoderLayers: 1, FinalNorm: true, LayerScale: goblock.Scalar},
	{Kind: goblock.BERT, Layers: 1, Vocab: 9, Context: 6, TokenTypes: 2, Variants: goblock.Variants{PositionOffset: 2, SkipPadding: true}},
	{Kind: goblock.Seq2Seq, Layers: 2, Vocab: 9, Positions: goblock.NoPositions, TieWeights: true, Variants: goblock.Variants{ScoreBias: "relative"}},
	{
		Kind: goblock.GPT, Layers: 2, Vocab: 9, Context: 6, NormFirst: true, Activation: goblock.GeGLU, Experts: 2, ExpertsPerToken: 1, RoPE: goblock.Halves,
		Variants: goblock.Variants{QKNorm: "head", BranchNorm: "sandwich", Parallel: "shared", Biases: "qkv+head", Window: 2, WindowLayers: "10"},
	},
}

func TestADescriptionSurvivesJSONAndListsTheModelsWeights(t *testing.T) {
	for _, c := range described {
		c.DModel, c.Heads, c.FeedForward = 8, 2, 6
		text, err := json.Marshal(c.Model())
		require.NoError(t, err)
		var description arch.Model
		require.NoError(t, json.Unmarshal(text, &description))
		assert.Empty(t, cmp.Diff(c.Model(), &description))

		model, err := goblock.Assemble(goblock.Random[float64](1), &description)
		require.NoError(t, err, c.Kind)
		var listed []goblock.Parameter
		for _, p := range description.Params() {
			listed = append(listed, goblock.Parameter{Name: p.Path, Shape: p.Shape})
		}
		assert.ElementsMatch(t, listed, model.Weights().Parameters(), c.Kind)
	}
}

func TestLayersThatDifferActAsEachDoesAlone(t *testing.T) {
	layers := []goblock.Config{
		{DModel: 8, Heads: 2, FeedForward: 6, BatchFirst: true},
		{DModel: 8, Heads: 4, KVHeads: 1, FeedForward: 10, BatchFirst: true, NormFirst: true, RMSNorm: true, Activation: goblock.SwiGLU, RoPE: goblock.Halves},
	}
	description := layers[0].Model()
	description.Body.Blocks = append(description.Body.Blocks, layers[1].Model().Body.Blocks...)
	description.Body.Blocks[0].Path, description.Body.Blocks[1].Path = "layers.0", "layers.1"
	stack, err := goblock.Assemble(goblock.Random[float64](1), description)
	require.NoError(t, err)

	x := tensor.New[float64](2, 3, 8)
	for i := range x.Data {
		x.Data[i] = float64(i*i%7) - 3
	}
	got, err := stack.Forward(goblock.Input[float64]{Src: x})
	require.NoError(t, err)
	weights := stack.Weights().StateDict()
	for i, c := range layers {
		own := goblock.Filled(func(p goblock.Parameter) []float64 { return weights[fmt.Sprintf("layers.%d.%s", i, p.Name)].Data })
		layer, err := goblock.Build(own, c)
		require.NoError(t, err)
		x, err = layer.Forward(goblock.Input[float64]{Src: x})
		require.NoError(t, err)
	}
	assert.Equal(t, x, got)
}

func TestADescriptionThatDoesNotFitIsAnError(t *testing.T) {
	for message, spoil := range map[string]func(*arch.Model){
		"a stack needs a block":                    func(m *arch.Model) { m.Body.Blocks = nil },
		"layers.1: a branch needs exactly one":     func(m *arch.Model) { m.Body.Blocks[1].Steps[0].Branches[0].Attention = nil },
		"layers.0: the key heads must divide":      func(m *arch.Model) { m.Body.Blocks[0].Branch(arch.SelfAttention).Attention.KVHeads = 3 },
		"layers.0: the activation must be":         func(m *arch.Model) { m.Body.Blocks[0].Branch(arch.FeedForward).MLP.Activation = "tanh" },
		"layers.1: a step needs a branch":          func(m *arch.Model) { m.Body.Blocks[1].Steps[0].Branches = nil },
		"layers.1: a block needs a step":           func(m *arch.Model) { m.Body.Blocks[1].Steps = nil },
		"layers.0: two blocks have the same path":  func(m *arch.Model) { m.Body.Blocks[1].Path = "layers.0" },
		"a norm has the wrong width, or an eps be": func(m *arch.Model) { m.Body.Norm = &arch.Norm{Width: 3} },
	} {
		description := goblock.Config{Kind: goblock.Encoder, Layers: 2, DModel: 8, Heads: 2}.Model()
		spoil(description)
		_, err := goblock.Assemble(goblock.Random[float32](1), description)
		assert.ErrorContains(t, err, message)
	}
}
