package main

import (
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func succeeds(t *testing.T, args ...string) map[string]any {
	t.Helper()
	end := commandLine(t, append(args, "--json")...)
	require.Equal(t, exitConforms, end.status, end.stderr)
	return end.object(t)
}

func TestCountHasItsPublicFields(t *testing.T) {
	counts := succeeds(t, "count", "--set", "d_model=256,dim_feedforward=1024,seq=1536")
	assert.EqualValues(t, 789_760, counts["parameters"])
	assert.EqualValues(t, 1_572_864, counts["macs_per_token"])

	const folder = "../../fixtures/checkpoints/bert"
	assert.Equal(t, succeeds(t, "inspect", folder)["parameters"], succeeds(t, "count", folder)["parameters"])
}

func TestBenchHasItsPublicFields(t *testing.T) {
	results := succeeds(t, "bench", "--set", "seq=5,d_model=16,dim_feedforward=8", "--turn", "0", "--kernels", "portable")["results"].([]any)
	require.Len(t, results, 1)
	assert.Equal(t, "goblock", results[0].(map[string]any)["engine"])
	assert.Positive(t, results[0].(map[string]any)["median_ms"])
}

func TestPrePostHasItsPublicFieldsAndAPlot(t *testing.T) {
	plot := filepath.Join(t.TempDir(), "loss.svg")
	runs := succeeds(t, "lab", "prepost", "--set", "num_layers=1,lr=0.001,steps=2,seeds=2", "--plot", plot)["runs"].([]any)
	require.Len(t, runs, 8)
	last := runs[7].(map[string]any)
	assert.Subset(t, last, map[string]any{"norm_first": false, "warmup": 200.0, "seed": 1.0})
	assert.Positive(t, last["final_loss"])
	picture, err := os.ReadFile(plot)
	require.NoError(t, err)
	assert.Contains(t, string(picture), "post-norm, warmup")
}

func TestCountBenchAndLabRefuseBadRequests(t *testing.T) {
	for problem, args := range map[string][]string{
		"unknown key":           {"count", "--set", "width=3"},
		"needs a checkpoint":    {"count", "--prefix", "model"},
		"no kernel set":         {"bench", "--kernels", "abacus"},
		"threads were asked":    {"bench", "--threads", "100000"},
		"--rounds":              {"bench", "--rounds", "0"},
		"draws the sizes":       {"bench", "--awkward", "1", "--set", "seq=3"},
		"no Python interpreter": {"bench", "--peers", "--python", filepath.Join(t.TempDir(), "python")},
		"name an experiment":    {"lab"},
		".svg or .png":          {"lab", "prepost", "--plot", "loss.gif"},
		"--plot":                {"lab", "prepost", "--plot", filepath.Join(t.TempDir(), "absent", "loss.svg")},
	} {
		end := commandLine(t, args...)
		assert.Equal(t, exitCouldNotRun, end.status, args)
		assert.Contains(t, end.stderr, problem)
	}
}

func TestCountNeedsOnlyConfigJSON(t *testing.T) {
	const whole = "../../fixtures/checkpoints/llama"
	config, err := os.ReadFile(whole + "/config.json")
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{"refs/main": {Data: []byte("0a")}, "snapshots/0a/config.json": {Data: config}}))
	want := commandLine(t, "count", "--json", whole).object(t)["parameters"]
	for _, folder := range []string{dir, filepath.Join(dir, "snapshots", "0a")} {
		assert.Equal(t, want, commandLine(t, "count", "--json", folder).object(t)["parameters"])
	}
}
