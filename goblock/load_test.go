package goblock_test

import (
	"maps"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func stored(model *goblock.Model[float64], prefix string) tensorfile.Tensors {
	tensors := tensorfile.Tensors{}
	for name, t := range model.Weights().StateDict() {
		tensors[prefix+name] = tensorfile.From(t)
	}
	return tensors
}

func assertLoads(t *testing.T, want *goblock.Model[float64], tensors tensorfile.Tensors, c goblock.Config) {
	t.Helper()
	got, err := goblock.Load[float64](tensors, c)
	require.NoError(t, err)
	assert.Empty(t, cmp.Diff(want.Weights().StateDict(), got.Weights().StateDict()))
}

func TestSavedModelsOpen(t *testing.T) {
	for name, s := range scenarios(2, 3, 8) {
		model, path := s.build(t), filepath.Join(t.TempDir(), "model.safetensors")
		require.NoError(t, model.Weights().Save(path))
		opened, err := goblock.Open[float64](path, s.config)
		require.NoError(t, err, name)
		assert.Equal(t, forward(t, model, s.in), forward(t, opened, s.in), name)
	}
}

func TestLoadFindsTheModelUnderAPrefix(t *testing.T) {
	s := scenarios(2, 3, 8)["encoder"]
	model := s.build(t)
	for _, prefix := range []string{"", "module.", "_orig_mod.", "state_dict.model.module."} {
		tensors := stored(model, prefix)
		tensors[prefix+"position_ids"] = tensorfile.From(tokens(5, 5))
		if prefix != "" {
			tensors["optimizer.state.0.exp_avg"] = tensorfile.From(normal[float32](1, 4))
		}
		assertLoads(t, model, tensors, s.config)
	}
}

func TestLoadAsksWhichOfSeveral(t *testing.T) {
	s := scenarios(2, 3, 8)["encoder"]
	model, average := s.build(t), newModel[float64](t, s.config)
	tensors := stored(model, "")
	maps.Copy(tensors, stored(average, "ema."))
	maps.Copy(tensors, stored(scenarios(2, 3, 8)["decoder"].build(t), "decoder."))
	_, err := goblock.Load[float64](tensors, s.config)
	assert.ErrorContains(t, err, `2 models fit, under the prefixes ["." "ema"]: choose one with Config.Prefix`)
	for prefix, want := range map[string]*goblock.Model[float64]{"ema": average, "ema.": average, ".": model} {
		s.config.Prefix = prefix
		assertLoads(t, want, tensors, s.config)
	}
}

func TestLoadTakesSeparateProjections(t *testing.T) {
	c := goblock.Config{DModel: 8, Heads: 4, KVHeads: 2, FeedForward: 5}
	model := scenario{config: c}.build(t)
	state := model.Weights().StateDict()
	for _, names := range [][2]string{{"_proj.weight", "_proj.bias"}, {"_proj_weight", ""}} {
		tensors := stored(model, "")
		delete(tensors, "self_attn.in_proj_weight")
		for part, rows := range map[string][2]int{"q": {0, 8}, "k": {8, 12}, "v": {12, 16}} {
			count := rows[1] - rows[0]
			tensors["self_attn."+part+names[0]] = tensorfile.From(tensor.Of(state["self_attn.in_proj_weight"].Data[8*rows[0]:8*rows[1]], count, 8))
			if names[1] != "" {
				delete(tensors, "self_attn.in_proj_bias")
				tensors["self_attn."+part+names[1]] = tensorfile.From(tensor.Of(state["self_attn.in_proj_bias"].Data[rows[0]:rows[1]], count))
			}
		}
		assertLoads(t, model, tensors, c)
	}
}

func TestLoadNamesTheTensorAndBothShapes(t *testing.T) {
	s := scenarios(2, 3, 8)["encoder"]
	for message, spoil := range map[string]func(tensorfile.Tensors){
		"model.linear1.weight has shape [8, 19], and the model needs [19, 8]": func(w tensorfile.Tensors) {
			w["model.linear1.weight"] = w["model.linear2.weight"]
		},
		"model.self_attn.out_proj.weight is missing: the model needs it with shape [8, 8]": func(w tensorfile.Tensors) {
			delete(w, "model.self_attn.out_proj.weight")
		},
		`"model.norm3.weight", of shape [8], was not read`: func(w tensorfile.Tensors) {
			w["model.norm3.weight"] = w["model.norm2.weight"]
		},
		"model.norm1.bias is stored as int64": func(w tensorfile.Tensors) {
			w["model.norm1.bias"] = tensorfile.From(tokens(3, 8))
		},
	} {
		tensors := stored(s.build(t), "model.")
		spoil(tensors)
		_, err := goblock.Load[float32](tensors, s.config)
		assert.ErrorContains(t, err, message)
	}
}

func TestTiedHeadMustEqualTheEmbedding(t *testing.T) {
	s := scenarios(2, 3, 8)["mixtral"]
	model := s.build(t)
	tensors := stored(model, "")
	tensors["head.weight"] = tensors["embed_tokens.weight"]
	assertLoads(t, model, tensors, s.config)
	tensors["head.weight"] = tensorfile.From(normal[float64](1, 11, 8))
	_, err := goblock.Load[float64](tensors, s.config)
	assert.ErrorContains(t, err, "head.weight differs from embed_tokens.weight")
}
