package pyclass_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/testenv"
)

var everyTrace = flag.Bool("every-trace", false, "also review traces of real models, and 300 correct ports")

// traces holds a reference, and what testdata/traces.py wrote for each of some plans.
type traces struct {
	dir     string
	options conformance.ReviewOptions
}

func tracesOf(t *testing.T, model string, plans ...string) traces {
	t.Helper()
	dir := t.TempDir()
	said, err := exec.CommandContext(t.Context(), testenv.Python(t), append([]string{"-B", "testdata/traces.py", dir, model}, plans...)...).CombinedOutput()
	require.NoError(t, err, "%s", said)
	if strings.HasPrefix(model, "tiny-") {
		model = filepath.Join(dir, model)
	}
	reference := pyclass.Reference{Hub: model, Inputs: filepath.Join(dir, plans[0]+".safetensors"), IsTrace: true, OwnWeights: true}
	compared, err := sharedPython(t).Compare(reference, nil, suite.Settings{}, filepath.Join(dir, "cases"))
	require.NoError(t, err)
	recorded, err := suite.Load(os.DirFS(filepath.Join(dir, "cases")))
	require.NoError(t, err)
	t.Cleanup(func() { recorded.Close() })
	options := conformance.ReviewOptions{Cases: recorded.Cases, OwnWeights: true, Allow: []string{"reduced-precision"}}
	return traces{dir, compared.Options(options)}
}

func (all traces) review(t *testing.T, plan string, without ...string) (*conformance.Report, error) {
	t.Helper()
	file, err := tensorfile.Open(filepath.Join(all.dir, plan+".safetensors"))
	require.NoError(t, err)
	defer file.Close()
	trace := conformance.Trace(maps.Clone(file.Tensors))
	for _, name := range without {
		delete(trace, name)
	}
	return conformance.Review(t.Context(), trace, all.options)
}

// check holds each plan to its findings, each written as id@stage. A stage is a prefix.
func (all traces) check(t *testing.T, wanted map[string]string) {
	t.Helper()
	for _, plan := range slices.Sorted(maps.Keys(wanted)) {
		t.Run(plan, func(t *testing.T) {
			r, err := all.review(t, plan)
			require.NoError(t, err)
			found := slices.DeleteFunc(slices.Clone(r.Findings), func(f conformance.Finding) bool { return f.Allowed })
			var said []string
			for _, f := range found {
				said = append(said, f.ID+"@"+f.Stage+" "+f.Summary)
			}
			require.Len(t, said, len(strings.Fields(wanted[plan])), r.Precision)
			for i, want := range strings.Fields(wanted[plan]) {
				assert.True(t, strings.HasPrefix(said[i], want), "%q is not %s", said[i], want)
			}
			assert.Equal(t, said == nil, r.Verdict == conformance.VerdictPass)
		})
	}
}

func TestATraceIsJudgedStepByStep(t *testing.T) {
	wanted := map[string]string{
		"plain": "", "paired+turned+kv16+q4": "", "prescaled+q8": "", "layers+q8": "",
		"q4+kv16+paired+base":             "rope-base@model.layers.0.self_attn",
		"q4+eps@1+gelu@2":                 "norm-eps-value@model.layers.1.input_layernorm activation-swapped@model.layers.2.mlp",
		"q8+neighbours":                   "rope-pairing@model.layers.0.self_attn",
		"layers+q8+relu@1":                "activation-swapped@model.layers.1.mlp",
		"kv16+transposed-o_proj@1+mean@2": "weight-transposed@model.layers.1.self_attn.o_proj norm-mean-subtracted@model.layers.2",
	}
	all := tracesOf(t, "tiny-llama", slices.Sorted(maps.Keys(wanted))...)
	all.check(t, wanted)

	r, err := all.review(t, "paired+turned+kv16+q4")
	require.NoError(t, err)
	assert.Equal(t, "products in 4 bits, attention in float16, the rest in float32", r.Precision)
	assert.Len(t, r.Steps, 3*15+3)

	_, err = all.review(t, "plain", "output")
	require.ErrorContains(t, err, "right, as far as model.norm")
	r, err = all.review(t, "q8+neighbours", "output")
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictFail, r.Verdict)
}

func TestAFaultInAMixtureOfExpertsIsNamed(t *testing.T) {
	wanted := map[string]string{"seed=7": "", "seed=10": "", "q8+relu@1": "activation-swapped@model.layers.1.mlp.experts"}
	tracesOf(t, "tiny-experts", slices.Sorted(maps.Keys(wanted))...).check(t, wanted)
}

func TestCorrectPortsThatRoundInAnyPlacePass(t *testing.T) {
	for model, count := range map[string]int{"tiny-llama": 200, "tiny-experts": 100} {
		if !*everyTrace {
			count = 4
		}
		wanted := map[string]string{}
		for seed := range count {
			wanted[fmt.Sprint("seed=", seed)] = ""
		}
		t.Run(model, func(t *testing.T) { tracesOf(t, model, slices.Sorted(maps.Keys(wanted))...).check(t, wanted) })
	}
}

func TestTracesOfRealModels(t *testing.T) {
	if !*everyTrace {
		t.Skip("it downloads three models; make test-traces runs it")
	}
	for model, wanted := range map[string]map[string]string{
		"HuggingFaceTB/SmolLM2-135M-Instruct": {
			"q4+kv16+paired+base":      "rope-base@model.layers.0.self_attn",
			"q4+kv16+neighbours":       "rope-pairing@model.layers.0.self_attn",
			"q4+backwards@7+eps@20":    "rope-direction@model.layers.7.self_attn norm-eps-value@model.layers.20.input_layernorm",
			"q8+kv16+tiled":            "gqa-head-order@model.layers.0.self_attn",
			"q8+scale@12+gelu@25":      "attention-scale@model.layers.12.self_attn activation-swapped@model.layers.25.mlp",
			"kv16+window+offset@3":     "sliding-window@model.layers.0.self_attn norm-gain-offset@model.layers.3.input_layernorm",
			"stretched+mean@29":        "rope-scaling@model.layers.0.self_attn norm-mean-subtracted@model.layers.29.input_layernorm",
			"q4+peeks@1+relu@14":       "causal-off-by-one@model.layers.1.self_attn activation-swapped@model.layers.14.mlp",
			"q4+bessel@10":             "norm-unbiased-variance@model.layers.10.input_layernorm",
			"kv16+transposed-o_proj@5": "weight-transposed@model.layers.5.self_attn.o_proj",
		},
		"openai-community/gpt2": {
			"q4+kv16+scale":          "attention-scale@transformer.h.0.attn",
			"q8+gelu":                "activation-swapped@transformer.h.0.mlp",
			"q4+bessel@4+relu@9":     "norm-unbiased-variance@transformer.h.4.ln_1 activation-swapped@transformer.h.9.mlp",
			"kv16+late+eps@6":        "position-offset@transformer.wpe norm-eps-value@transformer.h.6.ln_1",
			"q8+unbiased-c_fc@2":     "bias-dropped@transformer.h.2.mlp.c_fc",
			"q4+mean@11":             "norm-mean-kept@transformer.h.11.ln_1",
			"q8+kv16+peeks+offset@7": "causal-off-by-one@transformer.h.0.attn norm-gain-offset@transformer.h.7.ln_1",
			"window@3+silu@10":       "sliding-window@transformer.h.3.attn activation-swapped@transformer.h.10.mlp",
		},
		"sentence-transformers/all-MiniLM-L6-v2": {
			"q4+kv16+scale@2":          "attention-scale@encoder.layer.2.attention.self",
			"q4+gelu_new":              "gelu-tanh@encoder.layer.0.intermediate",
			"q8+eps@4":                 "norm-eps-value@encoder.layer.4.attention.output.LayerNorm",
			"kv16+causal+bessel@5":     "reference-edit@encoder.layer.0.attention.self norm-unbiased-variance@encoder.layer.5.attention.output.LayerNorm",
			"q8+late+relu@1":           "position-offset@embeddings.position_embeddings activation-swapped@encoder.layer.1.intermediate",
			"unbiased-value@3":         "bias-dropped@encoder.layer.3.attention.self.value",
			"q8+transposed-query@1":    "weight-transposed@encoder.layer.1.attention.self.query",
			"q4+kv16+mean@0+silu@3":    "norm-mean-kept@encoder.layer.0.attention.output.LayerNorm activation-swapped@encoder.layer.3.intermediate",
			"q4+offset@2+unbiased-key": "norm-gain-offset@encoder.layer.2.attention.output.LayerNorm",
			"kv16+window@4":            "sliding-window@encoder.layer.4.attention.self",
		},
	} {
		maps.Copy(wanted, map[string]string{"plain": "", "kv16": "", "q8+kv16": "", "q4+kv16+turned": ""})
		t.Run(filepath.Base(model), func(t *testing.T) { tracesOf(t, model, slices.Sorted(maps.Keys(wanted))...).check(t, wanted) })
	}
}
