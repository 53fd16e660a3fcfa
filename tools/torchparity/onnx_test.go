package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/tools/testenv"
)

const (
	onnxFiles = "../internal/onnxfile/testdata/"
	tinyBERT  = "hf:../../fixtures/checkpoints/bert"
)

func reviewJSON(t *testing.T, wantStatus int, args ...string) *conformance.Report {
	t.Helper()
	var stdout, stderr bytes.Buffer
	require.Equal(t, wantStatus, execute(t.Context(), append([]string{"review", "--json"}, args...), &stdout, &stderr), "%s%s", &stdout, &stderr)
	var report conformance.Report
	require.NoError(t, json.Unmarshal(stdout.Bytes(), &report))
	return &report
}

// The files are exports of the fixtures' tiny BERT. ONNX Runtime is installed if the cache lacks it.
func TestAnONNXFileIsReviewedWithNoGlue(t *testing.T) {
	testenv.Python(t)
	report := reviewJSON(t, exitConforms, onnxFiles+"fixed.onnx", "--against", tinyBERT)
	assert.Equal(t, []int{2, 6}, []int{report.Scope.MaxBatch, report.Scope.MaxLength})
	assert.Contains(t, report.Notes[0], "ids is input_ids, mask is attention_mask, types is token_type_ids")

	recorded := filepath.Join(t.TempDir(), "bert")
	fileCommand(t, exitConforms, "dump", "--against", tinyBERT, "--out", recorded)
	reviewJSON(t, exitConforms, onnxFiles+"bert.onnx", "--fixtures", recorded)

	for _, test := range []struct{ file, id, stage, node string }{
		{"scale.onnx", "attention-scale", "encoder.layer.1.attention.self", "/bert/encoder/layer.1/attention/self/Mul"},
		{"hidden.onnx", conformance.Unexplained, "encoder.layer.0.output.LayerNorm", "offset"},
		{"misfused.onnx", conformance.RuntimeOptimiser, "encoder.layer.0.output.LayerNorm", "offset"},
	} {
		report := reviewJSON(t, exitDiffers, onnxFiles+test.file, "--against", tinyBERT)
		require.Len(t, report.Findings, 1, test.file)
		f := report.Findings[0]
		assert.Equal(t, []string{test.id, test.stage, test.node}, []string{f.ID, f.Stage, f.Source.Node}, test.file)
	}
	report = reviewJSON(t, exitDiffers, onnxFiles+"scale.onnx", "--fixtures", recorded)
	assert.Equal(t, []string{conformance.Unexplained, "encoder.layer.1"}, []string{report.Findings[0].ID, report.Findings[0].Layer})
	report = reviewJSON(t, exitDiffers, onnxFiles+"quantised.onnx", "--fixtures", recorded)
	assert.Equal(t, "reduced-precision", report.Findings[0].ID)

	page := filepath.Join(t.TempDir(), "report.html")
	text := fileCommand(t, exitConforms, "review", onnxFiles+"quantised.onnx", "--against", tinyBERT, "--html", page)
	assert.Regexp(t, `encoder.layer.0 +\d\.\d\d% +█`, text)
	html, err := os.ReadFile(page)
	require.NoError(t, err)
	assert.Contains(t, string(html), "Error by layer")
}

func TestAnONNXFileDecodesThroughItsPast(t *testing.T) {
	testenv.Python(t)
	report := reviewJSON(t, exitConforms, onnxFiles+"past.onnx", "--against", onnxFiles+"decoder.py:Decoder")
	assert.Contains(t, report.Scope.Modes, "cache")
	report = reviewJSON(t, exitDiffers, onnxFiles+"restarts.onnx", "--against", onnxFiles+"decoder.py:Decoder")
	assert.Equal(t, "cache-mismatch", report.Findings[0].ID)
}

func TestAnONNXFileNeedsAReference(t *testing.T) {
	assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", onnxFiles+"bert.onnx"), "--against hf:NAME")
	assert.Contains(t, fileCommand(t, exitCouldNotRun, "review", onnxFiles+"fixed.onnx", "--against", tinyBERT, "--set", "seq=7"), "fixed at 6")
}
