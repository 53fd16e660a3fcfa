package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/testenv"
)

// runReport runs `torchparity run --json` and requires an exit status.
func runReport(t *testing.T, wantStatus int, flags ...string) conformance.Report {
	t.Helper()
	var stdout, stderr bytes.Buffer
	status := execute(t.Context(), append([]string{"run", "--json"}, flags...), &stdout, &stderr)
	var r conformance.Report
	require.NoError(t, json.Unmarshal(stdout.Bytes(), &r))
	for _, c := range r.Cases {
		if c.Status != conformance.Passed && status != wantStatus {
			t.Logf("%s %s: %s %+v", c.Name, c.DType, c.Message, c.Divergence)
		}
	}
	require.Equal(t, wantStatus, status, stderr.String())
	return r
}

func TestRunPassesTheBuiltInSuite(t *testing.T) {
	r := runReport(t, exitConforms)
	assert.Greater(t, r.Passed, 1000)
	assert.Zero(t, r.Skipped)
	for _, c := range r.Cases {
		if limit := map[string]float64{"float32": 2e-6, "float64": 4e-15}[c.DType]; c.Group == "textbook" {
			assert.LessOrEqual(t, float64(c.MaxDiff), limit, c.Name)
		}
	}
}

func TestRunRefusesAnEmptySelection(t *testing.T) {
	for message, flags := range map[string][]string{
		"no case":              {"--case", "nothing*"},
		"in shard 5/5":         {"--case", "textbook", "--shard", "5/5"},
		"--shard":              {"--shard", "0/2"},
		"--case":               {"--case", "["},
		"needs a folder":       {"--fixtures", ""},
		"not a fixture folder": {"--fixtures", t.TempDir()},
	} {
		assert.Contains(t, runReport(t, exitCouldNotRun, flags...).Error, message)
	}
}

func TestRunFailsOnAChangedWeight(t *testing.T) {
	const name = "decoder-pre-gelu-nomask-eval"
	folder := filepath.Join(t.TempDir(), "my fixtures")
	require.NoError(t, os.CopyFS(folder, fixtures.FS))
	manifest, err := suite.ReadManifest(fixtures.FS)
	require.NoError(t, err)

	file, err := tensorfile.OpenFS(fixtures.FS, "weights.safetensors")
	require.NoError(t, err)
	for _, entry := range manifest.Cases {
		if key := entry.Weights + ".linear1.weight"; entry.Name == name {
			weight, err := tensorfile.Values[float32](file.Tensors[key])
			require.NoError(t, err)
			weight.Data[3] += 1e-3
			file.Tensors[key] = tensorfile.From(weight)
		}
	}
	weightsPath := filepath.Join(folder, "weights.safetensors")
	require.NoError(t, tensorfile.Save(weightsPath, file.Tensors))

	failure := runReport(t, exitDiffers, "--fixtures", folder, "--case", name).Cases[0]
	assert.Contains(t, failure.Message, "weights.safetensors does not match its checksum")
	assert.Equal(t, "torchparity run --fixtures '"+folder+"' --case "+name+"-float32", failure.Rerun)

	// With the manifest brought into line, the numbers alone still fail the case.
	changed, err := os.ReadFile(weightsPath)
	require.NoError(t, err)
	manifest.Files["weights.safetensors"] = fmt.Sprintf("%x", sha256.Sum256(changed))
	delete(manifest.Files, "weights.pt")
	encoded, err := json.Marshal(manifest)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(folder, suite.ManifestName), encoded, 0o600))
	r := runReport(t, exitDiffers, "--fixtures", folder, "--case", name)
	assert.Equal(t, 2, r.Failed)
	for _, c := range r.Cases {
		assert.Empty(t, c.Message)
		assert.Equal(t, "linear1", c.Divergence.Stage)
	}
}

// dumpTo runs `torchparity dump` and returns its status and all that it printed.
func dumpTo(t *testing.T, folder string, flags ...string) (int, string) {
	t.Helper()
	var printed strings.Builder
	args := append([]string{"dump", "--out", folder, "--python", testenv.Python(t)}, flags...)
	status := execute(t.Context(), args, &printed, &printed)
	return status, printed.String()
}

func TestRunPassesADumpWithANewSeed(t *testing.T) {
	folder := t.TempDir()
	status, printed := dumpTo(t, folder, "--seed", "20260101")
	require.Equal(t, exitConforms, status, printed)
	fresh, builtIn := runReport(t, exitConforms, "--fixtures", folder), runReport(t, exitConforms)
	assert.Empty(t, fresh.Notes)
	assert.Equal(t, builtIn.Passed, fresh.Passed, "the built-in fixtures are out of date: run make fixtures")
	assert.NotEqual(t, builtIn.Groups, fresh.Groups)
}

func TestRunPassesADumpOfACheckpoint(t *testing.T) {
	file, err := tensorfile.OpenFS(fixtures.FS, "weights.safetensors")
	require.NoError(t, err)
	defer file.Close()
	manifest, err := suite.ReadManifest(fixtures.FS)
	require.NoError(t, err)
	model := filepath.Join(t.TempDir(), "model.safetensors")
	for _, entry := range manifest.Cases {
		if entry.Name == "stacks-transformer-post-final-norm" {
			require.NoError(t, tensorfile.Save(model, file.Tensors.Under(entry.Weights)))
		}
	}

	folder := filepath.Join(t.TempDir(), "out")
	status, printed := dumpTo(t, folder, "--checkpoint", model, "--set", "nhead=3,batch_first=false")
	require.Equal(t, exitConforms, status, printed)
	assert.Contains(t, printed, "assumed: --set activation=relu")
	assert.Equal(t, 2*(5+2), runReport(t, exitConforms, "--fixtures", folder).Passed)
}

func TestDumpPassesOnARefusal(t *testing.T) {
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, "notes.txt"), nil, 0o600))
	status, printed := dumpTo(t, folder)
	assert.Equal(t, exitCouldNotRun, status)
	assert.Equal(t, "torchparity: "+folder+" is not empty and was not made by dump: name a new or an empty folder\n", printed)
}
