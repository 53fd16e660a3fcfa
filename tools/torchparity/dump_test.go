package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// editedModel copies one of the tiny models, with changes to its config.json and without some of its weights.
func editedModel(t *testing.T, name string, changes string, dropped ...string) string {
	t.Helper()
	source, dir, config := "../../fixtures/checkpoints/"+name, t.TempDir(), map[string]json.RawMessage{}
	text, err := os.ReadFile(source + "/config.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &config))
	require.NoError(t, json.Unmarshal([]byte("{"+changes+"}"), &config))
	text, err = json.Marshal(config)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), text, 0o600))

	file, err := tensorfile.Open(source + "/model.safetensors")
	require.NoError(t, err)
	defer file.Close()
	for _, name := range dropped {
		delete(file.Tensors, name)
	}
	require.NoError(t, tensorfile.Save(filepath.Join(dir, "model.safetensors"), file.Tensors))
	return dir
}

func TestRunPassesADumpOfAHuggingFaceFolder(t *testing.T) {
	for model, want := range map[string][]string{
		editedModel(t, "mistral", `"sliding_window": 9`): {"layers-0", "layers-1", "window", "model", "greedy"},
		editedModel(t, "llama", "", "lm_head.weight"):    {"layers-0", "layers-1"},
	} {
		folder := t.TempDir()
		status, printed := dumpTo(t, folder, "--hf", model, "--set", "seq=7")
		require.Equal(t, exitConforms, status, printed)
		manifest, err := suite.ReadManifest(os.DirFS(folder))
		require.NoError(t, err)
		var names []string
		for _, c := range manifest.Cases {
			names = append(names, c.Name)
		}
		assert.Equal(t, want, names)
		assert.NoFileExists(t, filepath.Join(folder, "weights.pt"))
		assert.Equal(t, 2*len(want), runReport(t, exitConforms, "--fixtures", folder).Passed)
	}
}

func TestWhatCannotBeRecordedIsNeverIgnored(t *testing.T) {
	for problem, flags := range map[string][]string{
		"mish":          {"--hf", editedModel(t, "gpt2", `"activation_function": "mish"`)},
		"lacks":         {"--hf", editedModel(t, "gpt2", `"n_layer": 3`)},
		"config.json":   {"--hf", t.TempDir()},
		"whole number":  {"--checkpoint", "model.pt", "--set", "nhead=two"},
		"is not one of": {"--checkpoint", "model.pt", "--set", "rope=halves"},
	} {
		status, printed := dumpTo(t, t.TempDir(), flags...)
		assert.Equal(t, exitCouldNotRun, status)
		assert.Contains(t, printed, problem)
	}
}
