package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/tools/testenv"
)

// The adapter uses only what MLX, JAX and NumPy share, so NumPy runs it here.
func TestTheLlamaAdapterShowsItsSteps(t *testing.T) {
	python, dir := testenv.Python(t), t.TempDir()
	fileCommand(t, exitConforms, "init", "jax", dir)
	adapter := filepath.Join(dir, "adapter.py")
	written, err := os.ReadFile(adapter)
	require.NoError(t, err)
	// So large a vocabulary is thinned in the long cases.
	config := `{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 32, "intermediate_size": 48,
		"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20000, "max_position_embeddings": 128}`
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o666))
	changed := func(changes ...string) []string {
		text := strings.NewReplacer(append(changes, "jax.numpy", "numpy")...).Replace(string(written))
		require.NoError(t, os.WriteFile(adapter, []byte(text), 0o666))
		return []string{"--against", "hf:" + dir, "--", python, adapter}
	}

	assert.Equal(t, 128, reviewJSON(t, exitConforms, changed()...).Scope.MaxLength)

	found := reviewJSON(t, exitDiffers, changed("xp.sin(angles)", "-xp.sin(angles)")...).Findings
	require.Len(t, found, 1)
	assert.Equal(t, "rope-direction", found[0].ID)
	assert.Contains(t, strings.Split(string(written), "\n")[found[0].Source.Line-1], "rotated(q)")

	// With only its output, rounding is told from a fault of that size, and cannot be allowed.
	hidden := []string{"<= 128", "<= 0"}
	args := changed(append(hidden, "xp.repeat(t,", "xp.repeat(t.astype('float16').astype('float32'),")...)
	found = reviewJSON(t, exitDiffers, append([]string{"--allow", "reduced-precision"}, args...)...).Findings
	assert.Equal(t, "reduced-precision", found[0].ID)
	found = reviewJSON(t, exitDiffers, changed(append(hidden, "xp.repeat(t,", "xp.repeat(t + 1e-4 * xp.sin(3 * t),")...)...).Findings
	assert.Equal(t, "unexplained", found[0].ID)
}
