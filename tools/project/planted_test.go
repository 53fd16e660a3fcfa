package project

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The bugs go into one build through the compiler's overlay, so production code needs no switches for them.
// Each shows in cases that the others leave alone.
func TestRunCatchesBugsPlantedInGoblock(t *testing.T) {
	bugs := []struct{ file, right, wrong, cases, stage string }{
		{"goblock/feedforward.go", `"gelu": op.GELU,`, `"gelu": op.GELUTanh,`, "encoder-pre-gelu-nomask-eval", "activation"},
		{"goblock/block.go", "c.Memory, c.Cross,", "c.Memory, op.Masks[T]{},", "decoder-post-relu-memory*-eval", "multihead_attn.weights"},
		{"goblock/op/linear.go", "p.engine.SiLUBackward", "p.engine.GELUBackward", "gradients-encoder-swiglu", "grad.linear_gate."},
	}
	folder, replace := t.TempDir(), map[string]string{}
	for _, bug := range bugs {
		source, err := os.ReadFile(filepath.Join(root, bug.file))
		require.NoError(t, err)
		require.Contains(t, string(source), bug.right)
		replace[bug.file] = filepath.Join(folder, filepath.Base(bug.file))
		require.NoError(t, os.WriteFile(replace[bug.file], []byte(strings.Replace(string(source), bug.right, bug.wrong, 1)), 0o644))
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replace})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(folder, "overlay.json"), overlay, 0o644))
	goCommand(t, "build", "-overlay", filepath.Join(folder, "overlay.json"), "-o", folder, "./tools/torchparity")

	for _, bug := range bugs {
		command := exec.CommandContext(t.Context(), filepath.Join(folder, "torchparity"), "run", "--json", "--case", bug.cases)
		output, _ := command.Output()
		require.Equal(t, 1, command.ProcessState.ExitCode(), "%s", output)
		var report struct {
			Passed int
			Cases  []struct {
				Name       string
				Divergence struct{ Stage string }
			}
		}
		require.NoError(t, json.Unmarshal(output, &report))
		assert.Zero(t, report.Passed, bug.cases)
		for _, c := range report.Cases {
			assert.True(t, strings.HasPrefix(c.Divergence.Stage, bug.stage), "%s diverges at %q", c.Name, c.Divergence.Stage)
		}
	}
}
