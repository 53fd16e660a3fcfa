package pretrained_test

import (
	"encoding/json"
	"flag"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/pretrained"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/testenv"
)

const checkpoints = "../../fixtures/checkpoints/"

// families are the names of the tiny models.
var families = func() (names []string) {
	for _, f := range family.All {
		names = slices.AppendSeq(names, maps.Keys(f.Tiny))
	}
	return names
}()

var realFolder = flag.String("folder", "", "a real model's folder, to compare with what `dump --hf` recorded of it")
var realDump = flag.String("dump", "", "that recording")

func open(t *testing.T, path string) tensorfile.Tensors {
	t.Helper()
	file, err := tensorfile.Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return file.Tensors
}

func values[E tensor.Element](t *testing.T, stored *tensorfile.Tensor) tensor.Tensor[E] {
	t.Helper()
	if stored == nil {
		return tensor.Tensor[E]{}
	}
	read, err := tensorfile.Values[E](stored)
	require.NoError(t, err)
	return read
}

// conforms holds the model in dir, in both dtypes, to what transformers computed.
func conforms(t *testing.T, dir string, recorded tensorfile.Tensors) {
	t.Helper()
	wide, narrow, ownError := values[float64](t, recorded["output.float64"]), values[float64](t, recorded["output.float32"]), 0.0
	for i, value := range wide.Data {
		ownError = max(ownError, value-narrow.Data[i], narrow.Data[i]-value)
	}
	conformsIn[float32](t, dir, recorded, suite.Expected{Name: suite.Output, Value: narrow, OwnError: ownError})
	conformsIn[float64](t, dir, recorded, suite.Expected{Name: suite.Output, Value: wide, OwnError: ownError * 0x1p-29})
}

func conformsIn[T tensor.Float](t *testing.T, dir string, recorded tensorfile.Tensors, want suite.Expected) {
	t.Helper()
	model, err := pretrained.Open[T](dir)
	require.NoError(t, err)
	c := &suite.Case{Config: suite.Default(), Inputs: recorded, Expected: []suite.Expected{want}}
	judge(t, model, c)
	if greedy := values[int64](t, recorded["greedy"]); !greedy.Absent() {
		tokens, err := model.Generate(values[int64](t, recorded["input_ids"]), greedy.Shape[1])
		require.NoError(t, err)
		assert.Equal(t, greedy, tokens)
	}
}

func judge[T tensor.Float](t *testing.T, model *goblock.Model[T], c *suite.Case) conformance.CaseResult {
	t.Helper()
	in := goblock.Input[T]{Tokens: values[int64](t, c.Inputs["input_ids"]), TokenTypes: values[int64](t, c.Inputs["token_type_ids"])}
	in.TgtTokens = values[int64](t, c.Inputs["decoder_input_ids"])
	if padding := c.Inputs["memory_key_padding_mask"]; padding != nil {
		in.MemoryPadding = op.BoolMask[T](values[bool](t, padding))
	}
	if padding := c.Inputs["src_key_padding_mask"]; padding != nil {
		in.SrcPadding = op.BoolMask[T](values[bool](t, padding))
	}
	output, err := model.Forward(in)
	if c.Config.Generate > 0 {
		var tokens tensor.Tensor[int64]
		tokens, err = model.Generate(in.Tokens, c.Config.Generate)
		output = values[T](t, tensorfile.From(tokens))
	}
	require.NoError(t, err)
	result := conformance.Compare(c, conformance.Answer{Tensors: map[string]tensor.Tensor[float64]{suite.Output: tensor.Convert[float64](output)}})
	assert.Equal(t, conformance.Passed, result.Status, "%s off by %v, threshold %v", result.Message, result.MaxDiff, result.Threshold)
	return result
}

func recordedOf(t *testing.T, model string) tensorfile.Tensors {
	return open(t, checkpoints+model+"/recorded.safetensors")
}

func TestCheckpointsGiveWhatTransformersDoes(t *testing.T) {
	for _, model := range families {
		t.Run(model, func(t *testing.T) {
			conforms(t, checkpoints+model, recordedOf(t, model))
			embedded, err := pretrained.ReadFS(fixtures.FS, "checkpoints/"+model)
			require.NoError(t, err)
			defer embedded.Close()
			_, err = pretrained.Load[float32](embedded)
			assert.NoError(t, err)
		})
	}
}

// edited writes a copy of a checkpoint, with changes to its config.json and its weights.
func edited(t *testing.T, model string, edit func(config map[string]any, weights tensorfile.Tensors)) string {
	t.Helper()
	text, err := os.ReadFile(checkpoints + model + "/config.json")
	require.NoError(t, err)
	var config map[string]any
	require.NoError(t, json.Unmarshal(text, &config))
	weights := open(t, checkpoints+model+"/model.safetensors")
	edit(config, weights)

	dir := t.TempDir()
	text, err = json.MarshalIndent(config, "", " ")
	require.NoError(t, err)
	asOnWindows := "\ufeff" + strings.ReplaceAll(string(text), "\n", "\r\n")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(asOnWindows), 0o600))
	require.NoError(t, tensorfile.Save(filepath.Join(dir, "model.safetensors"), weights))
	return dir
}

func rename(weights tensorfile.Tensors, to func(string) string) {
	old := maps.Clone(weights)
	clear(weights)
	for name, t := range old {
		weights[to(name)] = t
	}
}

func zeros(shape ...int) *tensorfile.Tensor { return tensorfile.From(tensor.New[float32](shape...)) }

func TestOtherWaysOfSaving(t *testing.T) {
	for name, edit := range map[string]func(map[string]any, tensorfile.Tensors){
		"gpt2 with no prefix, and mask buffers": func(_ map[string]any, w tensorfile.Tensors) {
			rename(w, strings.NewReplacer("transformer.", "").Replace)
			w["h.0.attn.bias"], w["h.0.attn.masked_bias"] = zeros(1, 1, 16, 16), zeros()
		},
		"gpt2 in a wrapper, with both tied names": func(_ map[string]any, w tensorfile.Tensors) {
			w["lm_head.weight"] = w["transformer.wte.weight"]
			rename(w, func(name string) string { return "module." + name })
		},
		"gpt2 with only the head's name": func(_ map[string]any, w tensorfile.Tensors) {
			rename(w, strings.NewReplacer("transformer.wte", "lm_head").Replace)
		},
		"bert for a task, with gamma and beta": func(_ map[string]any, w tensorfile.Tensors) {
			old := strings.NewReplacer("LayerNorm.weight", "LayerNorm.gamma", "LayerNorm.bias", "LayerNorm.beta")
			rename(w, func(name string) string { return "bert." + old.Replace(name) })
			w["cls.predictions.bias"], w["classifier.weight"] = zeros(29), zeros(2, 12)
			w["bert.embeddings.position_ids"] = tensorfile.From(tensor.New[int64](1, 16))
		},
		"t5 with every copy of its table, and a bias that is never read": func(_ map[string]any, w tensorfile.Tensors) {
			for _, name := range []string{"encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"} {
				w[name] = w["shared.weight"]
			}
			w["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = zeros(8, 3)
		},
		"flan-t5 from before transformers 5": func(c map[string]any, _ tensorfile.Tensors) {
			for _, key := range []string{"scale_decoder_outputs", "dense_act_fn", "is_gated_act"} {
				delete(c, key)
			}
			c["tie_word_embeddings"] = false
		},
		"gpt-neox with mask buffers": func(_ map[string]any, w tensorfile.Tensors) {
			w["gpt_neox.layers.0.attention.bias"], w["gpt_neox.layers.0.attention.masked_bias"] = zeros(1, 1, 16, 16), zeros()
		},
		"llama from before transformers 5": func(c map[string]any, w tensorfile.Tensors) {
			delete(c, "rope_parameters")
			c["rope_theta"], c["rope_scaling"], w["model.layers.0.self_attn.rotary_emb.inv_freq"] = 500, nil, zeros(2)
		},
	} {
		t.Run(name, func(t *testing.T) {
			model := strings.Fields(name)[0]
			conforms(t, edited(t, model, edit), recordedOf(t, model))
		})
	}
}

func TestWeightsThatDoNotFitAreNamed(t *testing.T) {
	for problem, edit := range map[string]func(map[string]any, tensorfile.Tensors){
		`"transformer.h.1.mlp.c_fc.bias" is missing`: func(_ map[string]any, w tensorfile.Tensors) { delete(w, "transformer.h.1.mlp.c_fc.bias") },
		`"lm_head.weight" is missing`:                func(c map[string]any, _ tensorfile.Tensors) { c["tie_word_embeddings"] = false },
		`"lm_head.bias" has no place`:                func(_ map[string]any, w tensorfile.Tensors) { w["lm_head.bias"] = zeros(29) },
		`"transformer.h.1.attn.c_attn.bias" has no`:  func(c map[string]any, _ tensorfile.Tensors) { c["n_layer"] = 1 },
		`has shape [12, 48], and config.json calls`:  func(c map[string]any, _ tensorfile.Tensors) { c["n_inner"] = 12 },
		"are to be tied":                             func(_ map[string]any, w tensorfile.Tensors) { w["lm_head.weight"] = zeros(29, 12) },
		"not those of config.json's model_type":      func(c map[string]any, _ tensorfile.Tensors) { clear(c); c["model_type"] = "bert" },
		"no such file":                               func(c map[string]any, _ tensorfile.Tensors) { c["transformers_weights"] = "other.safetensors" },
		"leaves the folder":                          func(c map[string]any, _ tensorfile.Tensors) { c["transformers_weights"] = "../model.safetensors" },
		"2 models":                                   func(_ map[string]any, w tensorfile.Tensors) { w["ema.h.0.ln_1.weight"] = zeros(12) },
		"quantised": func(_ map[string]any, w tensorfile.Tensors) {
			w["transformer.h.0.mlp.c_fc.weight"] = tensorfile.From(tensor.New[int64](12, 48))
		},
	} {
		_, err := pretrained.Open[float32](edited(t, "gpt2", edit))
		assert.ErrorContains(t, err, problem)
	}
	_, err := pretrained.Open[float32](t.TempDir())
	assert.ErrorContains(t, err, "config.json")
	_, err = pretrained.Open[float32](checkpoints + "gpt2/model.safetensors")
	assert.ErrorContains(t, err, "name the folder")
}

func TestFoldersThatTransformersSavesNow(t *testing.T) {
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), testenv.Python(t), "-B", "testdata/save_models.py", dir)
	var types []string
	for _, f := range family.All {
		types = append(types, f.Types...)
	}
	cmd.Args = append(cmd.Args, types...)
	cmd.Env = append(cmd.Environ(), "PYTHONPATH=../..")
	log, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", log)

	recordings, err := filepath.Glob(filepath.Join(dir, "*.safetensors"))
	require.NoError(t, err)
	require.Len(t, recordings, 23)
	for _, recording := range recordings {
		t.Run(filepath.Base(recording), func(t *testing.T) {
			folder, recorded := strings.TrimSuffix(recording, ".safetensors"), open(t, recording)
			conforms(t, folder, recorded)
			trainsAndStopsAlike(t, folder, recorded)
		})
	}

	for _, modelType := range types {
		spelledOut, err := pretrained.Describe(filepath.Join(dir, "defaults", modelType))
		require.NoError(t, err)
		text := []byte(`{"model_type": "` + modelType + `"}`)
		bare, err := pretrained.Describe(folderWith(t, text))
		require.NoError(t, err)
		assert.Equal(t, spelledOut.Config.Model(), bare.Config.Model(), "the defaults of %s", modelType)
		assert.Equal(t, spelledOut.Stop, bare.Stop, "the defaults of %s", modelType)
	}
}

func folderWith(t *testing.T, config []byte) string {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	return dir
}

func trainsAndStopsAlike(t *testing.T, folder string, recorded tensorfile.Tensors) {
	checkpoint, err := pretrained.Read(folder)
	require.NoError(t, err)
	defer checkpoint.Close()
	model, err := pretrained.Load[float64](checkpoint)
	require.NoError(t, err)

	p, err := op.NewPass[float64](op.Options{})
	require.NoError(t, err)
	p.Record = true
	output, err := model.Apply(p, goblock.Input[float64]{Tokens: values[int64](t, recorded["input_ids"])})
	require.NoError(t, err)
	p.Backward(output, slices.Repeat([]float64{1}, len(output.Data)))
	assert.InDeltaSlice(t, values[float64](t, recorded["gradient"]).Data, model.Weights().Gradients(p)["embed_tokens.weight"].Data, 1e-9)

	for _, name := range recorded.Under("prompts").Names() {
		got, err := model.GenerateUntil(values[int64](t, recorded["prompts."+name]), 10, checkpoint.Stop)
		require.NoError(t, err)
		assert.Equal(t, values[int64](t, recorded["ended."+name]), got)
	}
}

func TestAFolderInTheHubsCache(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(dir, "snapshots", "0a1b"), os.DirFS(checkpoints+"llama")))
	require.NoError(t, os.Mkdir(filepath.Join(dir, "blobs"), 0o700))
	conforms(t, dir, recordedOf(t, "llama"))
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{"refs/main": {Data: []byte("0a1b")}, "snapshots/00/config.json": {}}))
	conforms(t, dir, recordedOf(t, "llama"))
}

func TestARealModel(t *testing.T) {
	if *realFolder == "" {
		t.Skip("needs a download: pass -folder and -dump")
	}
	recorded, err := suite.Load(os.DirFS(*realDump), func(c *suite.Case) bool { return c.Config.IsModel() })
	require.NoError(t, err)
	defer recorded.Close()
	narrow, err := pretrained.Open[float32](*realFolder)
	require.NoError(t, err)
	wide, err := pretrained.Open[float64](*realFolder)
	require.NoError(t, err)
	require.NotEmpty(t, recorded.Cases)
	for _, c := range recorded.Cases {
		var result conformance.CaseResult
		if c.Config.DType == suite.Float32 {
			result = judge(t, narrow, c)
		} else {
			result = judge(t, wide, c)
		}
		t.Logf("%s, %d new tokens: off by %.2g, threshold %.2g", c.ID(), c.Config.Generate, result.MaxDiff, result.Threshold)
	}
}

// Fused, stacked and transposed matrices are cut and joined in their own dtype, or in a wider one where they differ.
func TestHalfCheckpointsLoadTheirOwnValues(t *testing.T) {
	for _, model := range families {
		for _, dtypes := range [][]tensorfile.DType{{tensorfile.BFloat16}, {tensorfile.Float16, tensorfile.BFloat16, tensorfile.Float32}} {
			load := func(stored func(*tensorfile.Tensor) *tensorfile.Tensor) map[string]tensor.Tensor[float32] {
				loaded, err := pretrained.Open[float32](edited(t, model, func(_ map[string]any, w tensorfile.Tensors) {
					for i, name := range w.Names() {
						w[name] = stored(w[name].As(dtypes[i%len(dtypes)]))
					}
				}))
				require.NoError(t, err, model)
				return loaded.Weights().StateDict()
			}
			widened := load(func(w *tensorfile.Tensor) *tensorfile.Tensor { return tensorfile.From(values[float32](t, w)) })
			assert.Equal(t, widened, load(func(w *tensorfile.Tensor) *tensorfile.Tensor { return w }), model)
		}
	}
}
