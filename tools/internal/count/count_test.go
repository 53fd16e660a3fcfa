package count_test

import (
	"math"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/pretrained"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/count"
	"github.com/torchparity/torchparity/tools/internal/inspect"
)

func parse(t *testing.T, set string) suite.Settings {
	t.Helper()
	settings, err := suite.ParseSettings(set)
	require.NoError(t, err)
	return settings
}

func counted(t *testing.T, set string) *count.Counts {
	t.Helper()
	counts, err := count.OfSettings(parse(t, set))
	require.NoError(t, err)
	return counts
}

// build makes the real model, packed weights and all.
func build(t *testing.T, set string) *goblock.Model[float32] {
	t.Helper()
	zeros := goblock.Filled(func(p goblock.Parameter) []float32 { return make([]float32, p.Shape.Len()) })
	model, err := goblock.Build(zeros, parse(t, set).Apply(suite.Default()).Short())
	require.NoError(t, err)
	return model
}

// valuesIn counts the values that a model holds under any of the modules named.
func valuesIn(state map[string]tensor.Tensor[float32], modules ...string) (total int64) {
	for name, t := range state {
		for _, module := range modules {
			if strings.Contains(name, module) {
				total += int64(len(t.Data))
			}
		}
	}
	return total
}

func byName(parts []count.Part) map[string]int64 {
	counts := map[string]int64{}
	for _, part := range parts {
		counts[part.Name] = part.Count
	}
	return counts
}

func TestLayersOfTheOriginalPaperWithAnyNumberOfHeads(t *testing.T) {
	for layer, want := range map[string]int64{"encoder": 3_152_384, "decoder": 4_204_032} {
		for _, heads := range []string{"1", "2", "8", "64", "512"} {
			set := "d_model=512,dim_feedforward=2048,layer=" + layer + ",nhead=" + heads
			assert.Equal(t, want, counted(t, set).Parameters, set)
			assert.Equal(t, want, valuesIn(build(t, set).Weights().StateDict(), ""), set)
		}
	}
}

func TestGPT2Small(t *testing.T) {
	const set = "layer=gpt,d_model=768,nhead=12,dim_feedforward=3072,num_layers=12,vocab_size=50257,context=1024,"
	tied := counted(t, set+"tie_weights=true")
	assert.EqualValues(t, 124_439_808, tied.Parameters)
	assert.EqualValues(t, 28_348_416, byName(tied.ParameterParts)[count.Attention])
	assert.EqualValues(t, 56_669_184, byName(tied.ParameterParts)[count.MLP])
	assert.EqualValues(t, 50257*768, tied.SavedByTying)
	assert.EqualValues(t, 2*12*1024*768*4, tied.Memory.KVCache)

	untied := counted(t, strings.TrimPrefix(set, "layer=gpt,"))
	assert.Equal(t, tied.Parameters+50257*768, untied.Parameters)
	assert.Equal(t, tied.MACsPerToken, untied.MACsPerToken, "a tied head still multiplies")

	state := build(t, set+"tie_weights=true").Weights().StateDict()
	assert.EqualValues(t, 124_439_808, valuesIn(state, ""))
	assert.EqualValues(t, 28_348_416, valuesIn(state, "self_attn"))
	assert.EqualValues(t, 56_669_184, valuesIn(state, "linear1", "linear2"))
	assert.EqualValues(t, untied.Parameters, build(t, set).Weights().Count())
}

func TestMACs(t *testing.T) {
	const d, ff, length = 256, 1024, 1536
	const set = "d_model=256,dim_feedforward=1024,seq=1536,"
	encoder := counted(t, set)
	assert.EqualValues(t, 4*d*d+2*d*ff+2*length*d, encoder.MACsPerToken)
	assert.Contains(t, encoder.MACParts, count.Part{Name: count.Scores, Count: 2 * length * d, Share: 0.5})
	assert.Equal(t, encoder.MACsPerToken/2, valuesIn(build(t, set).Weights().StateDict(), "proj_weight", "proj.weight", "linear1.w", "linear2.w"))

	assert.EqualValues(t, 8*d*d+2*d*ff+4*length*d, counted(t, set+"layer=decoder").MACsPerToken)
	assert.EqualValues(t, 2*d*d+2*d*d/4+3*d*ff+2*length*d, counted(t, set+"activation=swiglu,num_kv_heads=2").MACsPerToken)
	assert.EqualValues(t, 4*d*d+8*d+2*2*d*ff+2*length*d, counted(t, set+"num_experts=8,experts_per_token=2").MACsPerToken)
}

// Mixtral 8x7B's published sizes: 46.7 billion parameters, of which a token meets 12.9 billion.
func TestAMixtureOfExperts(t *testing.T) {
	counts := counted(t, "layer=gpt,d_model=4096,nhead=32,num_kv_heads=8,dim_feedforward=14336,num_layers=32,vocab_size=32000,"+
		"positions=none,rope=halves,norm=rms,bias=false,activation=swiglu,num_experts=8,experts_per_token=2,seq=1")
	assert.InDelta(t, 46.7e9, counts.Parameters, 0.05e9)
	assert.InDelta(t, 12.9e9, counts.ActiveParameters, 0.05e9)
	assert.EqualValues(t, 2*32*8*128*4, counts.Memory.KVCache)
}

func TestActivationsAreThoseOfATrace(t *testing.T) {
	const batch, seq, width = 2, 5, 12
	x := tensor.New[float32](batch, seq, width)
	for set, in := range map[string]goblock.Input[float32]{
		"layer=encoder": {Src: x},
		"layer=decoder,activation=swiglu,num_kv_heads=1,head_dim=7,layer_scale=channel": {Tgt: x, Memory: x},
		"layer=gpt,num_layers=2,vocab_size=9,context=8,tie_weights=true":                {Tokens: tensor.New[int64](batch, seq)},
	} {
		set += ",batch=2,seq=5,d_model=12,nhead=3,dim_feedforward=20"
		stages, err := build(t, set).Trace(in, nil)
		require.NoError(t, err)
		var activations, weights float64
		for _, stage := range stages {
			isRepeat := stage.Name == "output" || strings.HasPrefix(stage.Name, "layers.") && strings.Count(stage.Name, ".") == 1
			if strings.HasSuffix(stage.Name, ".weights") {
				weights += 4 * float64(len(stage.Data))
			} else if !isRepeat {
				activations += 4 * float64(len(stage.Data))
			}
		}
		memory := counted(t, set).Memory
		assert.Equal(t, activations, memory.Activations, set)
		assert.Equal(t, weights, memory.AttentionWeights, set)
		assert.Equal(t, 2*memory.Weights, memory.Adam)
		assert.Equal(t, 2*memory.Weights, counted(t, set+",dtype=float64").Memory.Weights)
	}
}

func TestHuggingFaceFolders(t *testing.T) {
	const dir = "../../../fixtures/checkpoints/"
	for family, heads := range map[string]string{"gpt2": "nhead=3", "bert": "nhead=3", "mixtral": "nhead=6,num_kv_heads=2,head_dim=4"} {
		folder, err := count.OfCheckpoint(dir+family, "", parse(t, "seq=7"))
		require.NoError(t, err)
		weightsAlone, err := count.OfCheckpoint(dir+family+"/model.safetensors", "", parse(t, "seq=7,"+heads))
		require.NoError(t, err)
		weightsAlone.Notes = nil
		assert.Equal(t, folder, weightsAlone, family)
		if family == "bert" {
			assert.EqualValues(t, 12*12+12, byName(folder.ParameterParts)[count.Other], "the pooler")
		}
	}
	_, err := count.OfCheckpoint(dir+"gpt2", "", parse(t, "num_layers=3"))
	assert.ErrorContains(t, err, "not num_layers")
	_, err = count.OfCheckpoint(dir+"mixtral/model.safetensors", "", parse(t, ""))
	assert.ErrorContains(t, err, "give nhead", "the shapes show grouped or wider heads")
}

func TestEveryFamilyCountsWhatItStores(t *testing.T) {
	folders, err := filepath.Glob("../../../fixtures/checkpoints/*")
	require.NoError(t, err)
	for _, dir := range folders {
		checkpoint, err := pretrained.Describe(dir)
		require.NoError(t, err)
		c, err := checkpoint.Config.Resolve()
		require.NoError(t, err)
		file, err := tensorfile.Open(filepath.Join(dir, "model.safetensors"))
		require.NoError(t, err)
		stored := inspect.Summarise(file).Parameters
		require.NoError(t, file.Close())

		folder, err := count.OfCheckpoint(dir, "", parse(t, "seq=7"))
		require.NoError(t, err)
		assert.Equal(t, stored, folder.Parameters, dir)
		heads := parse(t, "seq=7").With("nhead", c.Heads).With("num_kv_heads", c.KVHeads).With("head_dim", c.HeadDim)
		weightsAlone, err := count.OfCheckpoint(filepath.Join(dir, "model.safetensors"), "", heads)
		require.NoError(t, err)
		assert.Equal(t, folder.ParameterParts, weightsAlone.ParameterParts, dir)
		assert.Equal(t, folder.MACParts, weightsAlone.MACParts, dir)
	}
}

func TestAStateDict(t *testing.T) {
	const set = "layer=transformer,d_model=16,nhead=4,dim_feedforward=24,num_layers=2,num_decoder_layers=3"
	path := filepath.Join(t.TempDir(), "model.safetensors")
	require.NoError(t, build(t, set).Weights().Save(path))

	counts, err := count.OfCheckpoint(path, "", parse(t, "nhead=4"))
	require.NoError(t, err)
	assert.Equal(t, counted(t, set), counts)

	counts, err = count.OfCheckpoint(path, "encoder.layers.1", parse(t, ""))
	require.NoError(t, err)
	assert.Equal(t, counted(t, "d_model=16,dim_feedforward=24").MACParts, counts.MACParts)
	assert.True(t, math.IsNaN(counts.Memory.AttentionWeights))
	var text strings.Builder
	counts.Print(&text)
	assert.Regexp(t, `attention weights +unknown`, text.String())

	_, err = count.OfCheckpoint(path, "", parse(t, "d_model=8"))
	assert.ErrorContains(t, err, "the weights say 16")
}

func TestWhatCannotBeCounted(t *testing.T) {
	for set, problem := range map[string]string{
		"d_model=10,nhead=3":               "not divisible",
		"layer=gpt":                        "needs vocab_size",
		"num_layers=4000,num_experts=4000": "the limit",
		"num_layers=4000,d_model=16000000": "2^53",
	} {
		_, err := count.OfSettings(parse(t, set))
		assert.ErrorContains(t, err, problem, set)
	}
}
