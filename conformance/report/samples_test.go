package report_test

import (
	"io"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensor"
)

var nan = conformance.Number(math.NaN())

func draw(t *testing.T, format func(io.Writer, *conformance.Report) error, r *conformance.Report) string {
	t.Helper()
	var text strings.Builder
	require.NoError(t, format(&text, r))
	return text.String()
}

// sampleRun has a case of every kind. Each sample puts its argument wherever a user's text can go.
func sampleRun(text string) *conformance.Report {
	r := &conformance.Report{Subject: "block" + text, Reference: "PyTorch" + text, Notes: []string{"noted" + text}, Cases: []conformance.CaseResult{
		{Name: "fine" + text, Group: "encoder" + text, DType: "float64", Status: conformance.Passed, MaxDiff: 1e-15, Threshold: 2e-14},
		{
			Name: "wrong" + text, Group: "decoder", DType: "float32", Status: conformance.Failed, MaxDiff: 0.25, Threshold: 1e-5,
			Stages: []conformance.StageResult{
				{Name: "norm1" + text, Status: conformance.Passed, MaxDiff: 0, Threshold: 1e-5},
				{Name: "self_attn" + text, Status: conformance.Failed, MaxDiff: 0.5, Threshold: 1e-5},
				{Name: "output", Status: conformance.Failed, MaxDiff: nan, Threshold: 1e-5},
			},
			Divergence: &conformance.Divergence{
				Stage: "self_attn" + text, MaxDiff: 0.5, Threshold: 1e-5, Index: []int{0, 1, 2}, Got: conformance.Number(float32(0.1)), Want: 0.6,
				Map: &conformance.ErrorMap{RowAxis: "position", ColumnAxis: "feature", Rows: 2, Columns: 2, Cells: [][]float64{{0, 0.5}, {0.01, math.Inf(1)}}},
			},
			Rerun: "torchparity run --case wrong" + text, Unread: []string{"norm1.bias" + text},
		},
		{Name: "crash", Group: "decoder", DType: "float32", Status: conformance.Failed, MaxDiff: nan, Threshold: nan, Message: "crashed" + text, Log: "one\ntwo" + text},
		{Name: "crash-too", Group: "decoder", DType: "float32", Status: conformance.Failed, MaxDiff: nan, Threshold: nan, Message: "crashed" + text},
		{Name: "masked", Group: "masks", DType: "float32", Status: conformance.Skipped, MaxDiff: nan, Threshold: nan, Message: "no masks" + text},
	}}
	r.Tally()
	return r
}

func sampleReview(text string) *conformance.Report {
	r := sampleRun(text)
	r.Findings = []conformance.Finding{{
		ID: "gelu-tanh", Stage: "activation" + text, Summary: "GELU is the tanh form" + text, Explanation: "PyTorch uses erf.",
		Fix: "Use erf." + text, Kind: conformance.KindDesignChoice, Size: 4.7e-4,
	}}
	r.Diagnosis = conformance.Diagnosis{
		Proof: "PyTorch with this change matches you to 2e-15.",
		Checklist: []conformance.ChecklistLine{
			{Claim: "padding does not leak", Status: conformance.CheckPassed, Measurement: "moved by 0" + text},
			{Claim: "copied weights match", Status: conformance.CheckFailed, Measurement: "4.7e-04"},
			{Claim: "a stack ends in a norm", Status: conformance.NotChecked, Measurement: "one layer"},
		},
		Skips:       []conformance.Skip{{Reason: "no masks" + text, Cases: 1}},
		Constructor: "nn.TransformerEncoderLayer(24, 4)" + text,
		WeightMap:   []conformance.WeightRole{{Name: "norm1.weight", Source: "ln.weight" + text}, {Name: "norm1.bias", Source: "ln.bias" + text}},
	}
	return r
}

func sampleDiff(text string) *conformance.Report {
	side := func(value float64) *conformance.DiffSide {
		return &conformance.DiffSide{DType: "float32", Shape: tensor.Shape{2, 3}, Value: value}
	}
	r := &conformance.Report{Reference: "a.pt" + text, Subject: "b.pt", Diff: conformance.Diff{Summary: "2 tensors differ", Tensors: []conformance.TensorDiff{
		{Name: "w" + text, Status: conformance.Failed, Kind: conformance.OtherValues, A: side(1), B: side(1.5), Differing: 2, NaNMismatches: 1, MaxAbs: 0.5, MaxRel: 0.33, MaxULP: 12, Index: []int{1, 2}},
		{Name: "extra", Status: conformance.Failed, Kind: conformance.OnlyInB, B: side(0), MaxAbs: math.NaN()},
	}}}
	r.Cases = []conformance.CaseResult{{Name: "w" + text, DType: "float32", Status: conformance.Failed, MaxDiff: 0.5}}
	r.Tally()
	return r
}

func sampleDrift(text string) *conformance.Report {
	fine := conformance.DriftCell{Status: conformance.DriftSame, Text: "ok"}
	same, moved := conformance.DriftCell{Status: conformance.DriftSame, Text: "NaN"}, conformance.DriftCell{Status: conformance.DriftBehaviour, Text: "ok"}
	return &conformance.Report{Verdict: conformance.VerdictFail, Drift: conformance.Drift{
		Conclusion: "One change" + text,
		Boundaries: []conformance.Boundary{{
			LastGood: "2.4.1", FirstBad: "2.5.1" + text, Kind: conformance.DriftBehaviour, Stage: "self_attn", Summary: "NaN became a number" + text,
			Case: "empty-row" + text, Cases: []string{"empty-row", "left-padding"},
			Environment: []conformance.EnvironmentChange{{Name: "mkl", Good: "2023", Bad: "2024" + text}},
			Reproducer:  &conformance.Reproducer{File: "drift.py", Script: "import torch\nprint(1)" + text, GoodPrints: "nan", BadPrints: "0.5" + text},
		}},
		Versions: []conformance.DriftVersion{{Version: "2.0.0"}, {Version: "2.3.1"}, {Version: "2.4.1"}, {Version: "2.5.1" + text}},
		Matrix: []conformance.DriftRow{
			{Group: "encoder", Cells: []conformance.DriftCell{fine, fine, fine, fine}},
			{Group: "masked rows" + text, Cells: []conformance.DriftCell{same, same, same, moved}},
			{Group: "decoder", Cells: []conformance.DriftCell{fine, fine, fine, fine}},
		},
	}}
}

func sampleError(text string) *conformance.Report {
	return &conformance.Report{Verdict: conformance.VerdictError, Error: "the program hung" + text + "\nits output ended:\n    waiting" + text}
}

var samples = map[string]func(text string) *conformance.Report{
	"run": sampleRun, "review": sampleReview, "diff": sampleDiff, "bisect": sampleDrift, "error": sampleError,
}

// hostile is text that would be markup, or a command, in one format or another.
const hostile = "</pre></title></script><script>document.title='pwned'</script>\"><img src=x onerror=\"document.title='pwned'\">]]>" +
	"\x1b[2J\r\x00\u009b\u202e\xff|\n```\n# [link](page) **bold** `code` <b>tag</b> @someone\n"
