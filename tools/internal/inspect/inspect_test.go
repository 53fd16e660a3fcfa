package inspect_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/inspect"
	"github.com/torchparity/torchparity/tools/testenv"
)

const saved = "../../../goblock/tensorfile/testdata/saved/"

func summarise(t *testing.T, path string) *inspect.Summary {
	t.Helper()
	file, err := tensorfile.Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return inspect.Summarise(file)
}

// Whatever inspect reads from a recorded case's weights must be true of the configuration that PyTorch built.
func TestRecognisesEveryFixture(t *testing.T) {
	loaded, err := suite.Load(fixtures.FS, func(c *suite.Case) bool { return c.Config.DType == suite.Float32 })
	require.NoError(t, err)
	defer loaded.Close()
	for _, c := range loaded.Cases {
		if c.Config.Layer == suite.Attention || c.Config.PositionOffset > 0 { // no layer, and rows that no name explains
			continue
		}
		wrapped := tensorfile.Tensors{}
		for name, weight := range c.Weights {
			wrapped["state_dict.module."+name] = weight
		}
		found := inspect.Summarise(&tensorfile.File{Tensors: wrapped}).Architectures
		require.Len(t, found, 1, c.Name)
		assert.Equal(t, "state_dict.module.", found[0].Prefix, c.Name)
		settings, err := suite.ParseSettings(found[0].Settings)
		require.NoError(t, err, c.Name)
		assert.True(t, settings.Match(c.Config), "%s is not %s", c.Name, found[0].Settings)
	}
}

func TestAgainstPyTorchAndTransformers(t *testing.T) {
	const script = `
import json, torch, transformers as hf
nn, size = torch.nn, dict(vocab_size=11, hidden_size=8, intermediate_size=12, num_hidden_layers=3, num_attention_heads=2)
models = {
    "GPT-2": hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, n_embd=8, n_inner=12, n_layer=3, n_head=2)),
    "BERT": hf.BertForMaskedLM(hf.BertConfig(**size)),
    "Llama": hf.LlamaForCausalLM(hf.LlamaConfig(**size, num_key_value_heads=1, tie_word_embeddings=True)),
    "Llama with a mixture of experts (as Mixtral)": hf.MixtralForCausalLM(hf.MixtralConfig(**size, num_key_value_heads=1)),
    "nn.Transformer": nn.Transformer(8, 2, 3, 1, 12),
}
for name, model in models.items():
    optimizer = torch.optim.Adam(model.parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict(), "rng": torch.get_rng_state(), "loss": torch.ones(())}, name)
print(json.dumps({name: sum(p.numel() for p in model.parameters()) for name, model in models.items()}))
`
	python := exec.CommandContext(t.Context(), testenv.Python(t), "-c", script)
	var stderr bytes.Buffer
	python.Dir, python.Stderr = t.TempDir(), &stderr
	text, err := python.Output()
	require.NoError(t, err, stderr.String())
	var counts map[string]int64
	require.NoError(t, json.Unmarshal(text, &counts))
	require.Len(t, counts, 5)
	for name, count := range counts {
		summary := summarise(t, filepath.Join(python.Dir, name))
		assert.Equal(t, count, summary.Parameters, name)
		require.Len(t, summary.Architectures, 1, name)
		assert.Equal(t, name, summary.Architectures[0].Name)
		assert.Subset(t, strings.Split(summary.Architectures[0].Settings, ","), []string{"d_model=8", "dim_feedforward=12", "num_layers=3"}, name)
		assert.Contains(t, summary.Architectures[0].Unknown[0], "heads")
	}
}

func TestHuggingFaceFolders(t *testing.T) {
	for folder, want := range map[string]string{
		"gpt2": "tie_weights=true", "bert": "type_vocab_size=2", "llama": "tie_weights=false", "mixtral": "num_experts=4",
	} {
		found := summarise(t, "../../../fixtures/checkpoints/"+folder).Architectures
		require.Len(t, found, 1, folder)
		assert.Contains(t, found[0].Settings, want)
		_, err := suite.ParseSettings(found[0].Settings)
		assert.NoError(t, err, folder)
	}
}

// Every tiny model is taken for its family or for one that looks the same, and has what that family's weights say.
func TestRecognisesEveryFamily(t *testing.T) {
	for _, f := range family.All {
		for name, text := range f.Tiny {
			d, err := family.Describe([]byte(text))
			require.NoError(t, err)
			found := summarise(t, "../../../fixtures/checkpoints/"+name).Architectures
			require.Len(t, found, 1, name)
			if found[0].Name != d.Family.Name {
				assert.Contains(t, found[0].Unknown[len(found[0].Unknown)-1], d.Family.Name, name)
			} else {
				assert.True(t, found[0].Known.Match(suite.ConfigOf(d.Config)), "%s is not %s", name, found[0].Settings)
			}
		}
	}
}

func TestTiedWeightsCountOnce(t *testing.T) {
	summary := summarise(t, saved+"module.pt") // a 5 by 2 embedding tied to the head, and one BatchNorm1d(2) used twice
	assert.Equal(t, []int64{14, 14, 10}, []int64{summary.Parameters, summary.SharedParameters, summary.OtherElements})
	head := summary.Tensors[len(summary.Tensors)-1]
	assert.Equal(t, []any{"head.weight", "embed.weight", true}, []any{head.Name, head.SharesWith, head.Tied})
	assert.Empty(t, summary.Architectures)
}

func TestStats(t *testing.T) {
	long := tensor.New[float64](50_000)
	copy(long.Data[40_000:], []float64{math.NaN(), math.Inf(-1), -3, 49_998 + 3, math.Inf(1)})
	long.Data = append(long.Data, 0)
	summary := inspect.Summarise(&tensorfile.File{Tensors: tensorfile.Tensors{
		"a": tensorfile.From(tensor.Of(long.Data, 50_001)),
		"b": tensorfile.From(tensor.Of([]float64{math.NaN()}, 1)),
	}})
	require.NoError(t, summary.Read(t.Context(), true, func(int64) {}))
	a, b := summary.Tensors[0].Stats, summary.Tensors[1].Stats
	assert.Equal(t, []any{-3.0, 50_001.0, 1, 2}, []any{a.Min, a.Max, a.NaN, a.Inf})
	assert.InDelta(t, 1, a.Mean, 1e-12)
	assert.True(t, math.IsNaN(b.Min) && math.IsNaN(b.Mean) && b.NaN == 1)

	for _, name := range []string{"exotic.pt", "dtypes.safetensors", "compressed.npz"} {
		assert.NoError(t, summarise(t, saved+name).Read(t.Context(), true, func(int64) {}), name)
	}
}

func TestReadFindsDamage(t *testing.T) {
	data, err := os.ReadFile(saved + "views.pt")
	require.NoError(t, err)
	data[bytes.Index(data, []byte("/data/0"))+200] ^= 1
	file, err := tensorfile.OpenFS(fstest.MapFS{"f": {Data: data}}, "f")
	require.NoError(t, err)
	assert.ErrorContains(t, inspect.Summarise(file).Read(t.Context(), false, func(int64) {}), "checksum")
}

func ExampleSummarise() {
	file, err := tensorfile.Open("../../../fixtures/checkpoints/llama")
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	found := inspect.Summarise(file).Architectures[0]
	fmt.Println(found.Name, "under", found.Prefix)
	// Output: Llama under model.
}
