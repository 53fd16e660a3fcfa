package main

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/tools/internal/ggufrun"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/testenv"
)

// llama.cpp is installed if the cache lacks it. The files are in Q4_0, and the right one is in two parts.
func TestGGUFFiles(t *testing.T) {
	testenv.Python(t)
	environment, err := pyenv.Cache{Log: io.Discard}.Ensure(t.Context(), ggufrun.Environment)
	require.NoError(t, err)
	dir := t.TempDir()
	write := exec.CommandContext(t.Context(), environment.Python, "testdata/gguf/write.py", dir)
	write.Env = append(os.Environ(), "PYTHONPATH=../..")
	printed, err := write.CombinedOutput()
	require.NoError(t, err, "%s", printed)
	in := func(name string) string { return filepath.Join(dir, name+".gguf") }
	right, against := in("right-00001-of-00002"), "--against=hf:"+dir

	t.Run("a right one passes", func(t *testing.T) {
		report := reviewJSON(t, exitConforms, right, against, "--gguf-python", environment.Python)
		assert.Equal(t, "weights in Q4_0/F32, attention in float16, the rest in float32", report.Precision)
		assert.Contains(t, report.Scope.String(), "eval, cache")
		assert.Contains(t, report.Scope.String(), "the tokenizer")
		assert.GreaterOrEqual(t, report.Scope.MaxLength, 32)
		assert.Contains(t, report.Notes[0], environment.Python)
		assert.Contains(t, report.Notes[1], "Each of 21 tensors")
		assert.Len(t, report.ErrorByLayer, 3)
		assert.InDelta(t, 0.1, float64(report.Predictions.KLDivergence), 0.09)
		assert.InDelta(t, 0.6, report.Predictions.SameTopToken, 0.3)
	})

	t.Run("each fault is named", func(t *testing.T) {
		var summaries []string
		for _, f := range reviewJSON(t, exitDiffers, in("wrong"), against).Findings {
			summaries = append(summaries, f.ID+": "+f.Summary)
		}
		require.Len(t, summaries, 4)
		assert.Contains(t, summaries[0], "weight-differs: blk.1.ffn_gate.weight holds model.layers.1.mlp.up_proj.weight")
		assert.Contains(t, summaries[1], "weight-differs: blk.1.ffn_up.weight holds model.layers.1.mlp.gate_proj.weight")
		assert.Contains(t, summaries[2], "weight-differs: token_embd.weight is damaged: a block in row 1 ")
		assert.Regexp(t, "^rope-base: .* llama.rope.freq_base = 13000$", summaries[3])
	})

	t.Run("unpermuted rows cannot be allowed", func(t *testing.T) {
		findings := reviewJSON(t, exitDiffers, in("unpermuted"), against, "--allow", "rope-pairing").Findings
		require.Len(t, findings, 1)
		assert.Regexp(t, "blk.0.attn_q.weight holds .* not permuted", findings[0].Summary)
	})

	t.Run("inspect", func(t *testing.T) {
		text := fileCommand(t, exitConforms, "inspect", in("right-00002-of-00002"))
		assert.Contains(t, text, "llama.rope.freq_base = 10000\n")
		assert.Regexp(t, `blk.1.ffn_down.weight +Q4_0 +\[64, 96\]`, text)
		assert.Regexp(t, `GGUF, in 2 shards\nTensors +21,.*\nParameters +77,120\nArchitecture +llama`, text)
	})

	t.Run("errors", func(t *testing.T) {
		whole, err := os.ReadFile(in("wrong"))
		require.NoError(t, err)
		first, err := os.ReadFile(right)
		require.NoError(t, err)
		for _, test := range []struct {
			name, want string
			data       []byte
		}{
			{"cut", "cut short", whole[:len(whole)-100]},
			{"header", "cut short", whole[:200]},
			{"foreign", "not a GGUF file", []byte("<html>Not found</html>")},
			{"lone-00001-of-00002", "part 2 of 2 is missing", first},
			{"renamed", "one of 2 parts", first},
		} {
			require.NoError(t, os.WriteFile(in(test.name), test.data, 0o600))
			assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", in(test.name), against), test.want)
			assert.Contains(t, fileCommand(t, exitCouldNotRun, "inspect", in(test.name)), test.want)
		}
		assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", in("unknown"), against), "unknown model architecture: 'llama99'")
		assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", right, "--against=hf:../../fixtures/checkpoints/llama"), "not of one size")
		assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", right), "--against hf:NAME")
		assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", right, against, "--set", "batch=2"), "only seq")
	})
}
