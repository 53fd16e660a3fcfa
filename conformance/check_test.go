package conformance_test

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// altered answers with PyTorch's own results, after a change.
type altered func(*conformance.Answer)

func (alter altered) Run(_ context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	answers := make([]conformance.Answer, len(cases))
	for i, c := range cases {
		answers[i].Tensors = map[string]tensor.Tensor[float64]{}
		for _, expected := range c.Expected {
			answers[i].Tensors[expected.Name] = expected.Value.Clone()
		}
		alter(&answers[i])
	}
	return answers, nil
}

func builtInCases(t *testing.T, pattern string) []*suite.Case {
	t.Helper()
	glob, err := suite.Glob(pattern)
	require.NoError(t, err)
	loaded, err := suite.Load(fixtures.FS, glob)
	require.NoError(t, err)
	require.NotEmpty(t, loaded.Cases)
	return loaded.Cases
}

func checkAltered(t *testing.T, cases []*suite.Case, alter altered) *conformance.Report {
	t.Helper()
	report, err := conformance.Check(t.Context(), alter, cases)
	require.NoError(t, err)
	return report
}

const stagedCase = "encoder-pre-gelu-nomask-eval-float32"

func TestCheckDrawsTheLineAtTheThreshold(t *testing.T) {
	cases := builtInCases(t, stagedCase)
	threshold := float64(checkAltered(t, cases, func(*conformance.Answer) {}).Cases[0].Threshold)
	for factor, want := range map[float64]conformance.Verdict{0.99: conformance.VerdictPass, -1.01: conformance.VerdictFail} {
		report := checkAltered(t, cases, func(a *conformance.Answer) { a.Tensors["output"].Data[119] += factor * threshold })
		assert.Equal(t, want, report.Verdict)
	}
}

func TestCheckNeverPasses(t *testing.T) {
	cases := builtInCases(t, stagedCase)
	reshaped := func(length int, shape ...int) altered {
		return func(a *conformance.Answer) {
			a.Tensors["output"] = tensor.Of(a.Tensors["output"].Data[:length], shape...)
		}
	}
	for name, tc := range map[string]struct {
		alter   altered
		message string
	}{
		"NaN first":     {func(a *conformance.Answer) { a.Tensors["output"].Data[0] = math.NaN() }, ""},
		"NaN last":      {func(a *conformance.Answer) { a.Tensors["output"].Data[119] = math.NaN() }, ""},
		"infinity":      {func(a *conformance.Answer) { a.Tensors["output"].Data[5] = math.Inf(-1) }, ""},
		"another shape": {reshaped(120, 5, 2, 12), "output has shape [5, 2, 12], and must have shape [2, 5, 12]"},
		"too few":       {reshaped(0, 2, 5, 12), "output has 0 values, and shape [2, 5, 12] needs 120"},
		"no output":     {func(a *conformance.Answer) { delete(a.Tensors, "output") }, `the answer has no tensor "output"`},
		"an error":      {func(a *conformance.Answer) { a.Err, a.Skip = errors.New("broke"), "and skipped" }, "broke"},
	} {
		report := checkAltered(t, cases, tc.alter)
		assert.Equal(t, conformance.VerdictFail, report.Verdict, name)
		assert.Equal(t, tc.message, report.Cases[0].Message, name)
		encoded, err := json.Marshal(report)
		require.NoError(t, err, name)
		assert.Contains(t, string(encoded), `"status":"fail","max_diff":null`, name)
	}
}

func TestCheckingNothingIsAnError(t *testing.T) {
	skip := altered(func(a *conformance.Answer) { a.Skip = "not mine" })
	_, err := conformance.Check(t.Context(), skip, nil)
	require.Error(t, err)

	report := checkAltered(t, builtInCases(t, stagedCase), skip)
	assert.Equal(t, conformance.VerdictError, report.Verdict)
	assert.Equal(t, 1, report.Skipped)

	probe := &suite.Case{Name: "probe"}
	assert.Equal(t, conformance.Failed, conformance.Compare(probe, conformance.Answer{}).Status)
}

func TestCheckFindsTheFirstStageAndTheWorstElement(t *testing.T) {
	cases := builtInCases(t, stagedCase)
	result := checkAltered(t, cases, func(a *conformance.Answer) {
		a.Tensors["norm1"] = tensor.New[float64](3) // another layout, which says nothing
		a.Tensors["self_attn.q"].Data[7] += 0.25
		a.Tensors["self_attn.q"].Data[((1*3+2)*5+3)*4+1] += 0.5
		a.Tensors["output"].Data[0] += 4
	}).Cases[0]

	q, _ := cases[0].Expect("self_attn.q")
	value := conformance.Number(q.Value.Data[((1*3+2)*5+3)*4+1])
	want := &conformance.Divergence{Stage: "self_attn.q", MaxDiff: 0.5, Index: []int{1, 2, 3, 1}, Got: value + 0.5, Want: value}
	assert.Empty(t, cmp.Diff(want, result.Divergence, cmpopts.IgnoreFields(conformance.Divergence{}, "Threshold", "Map")))
	assert.InDelta(t, 4, float64(result.MaxDiff), 1e-9)
	assert.InDelta(t, 0.5, result.Divergence.Map.Cells[3][2*4+1], 1e-9, "position 3, feature 1 of head 2")
}

func TestStagesDecideOnlyWhenClaimed(t *testing.T) {
	cases := builtInCases(t, stagedCase)
	for name, alter := range map[string]altered{
		"differs": func(a *conformance.Answer) { a.Tensors["self_attn.k"].Data[0]++ },
		"missing": func(a *conformance.Answer) { delete(a.Tensors, "self_attn.k") },
	} {
		assert.Equal(t, conformance.VerdictPass, checkAltered(t, cases, alter).Verdict, name)
		strict, err := conformance.CheckStages(t.Context(), alter, cases)
		require.NoError(t, err)
		assert.Equal(t, conformance.VerdictFail, strict.Verdict, name)
		assert.Equal(t, "self_attn.k", strict.Cases[0].Divergence.Stage, name)
	}
}

func TestGradientsAreRequired(t *testing.T) {
	result := checkAltered(t, builtInCases(t, "gradients-encoder-pre-nomask-float64"), func(a *conformance.Answer) {
		delete(a.Tensors, "grad.norm1.bias")
	}).Cases[0]
	assert.Equal(t, conformance.Failed, result.Status)
	assert.Equal(t, "grad.norm1.bias", result.Divergence.Stage)
}

func TestTokensMustBeEqual(t *testing.T) {
	cases := builtInCases(t, "cache-gpt-learned-greedy")
	assert.Equal(t, 2, checkAltered(t, cases, func(*conformance.Answer) {}).Passed)
	assert.Equal(t, 2, checkAltered(t, cases, func(a *conformance.Answer) { a.Tensors["output"].Data[3] += 1e-9 }).Failed)
}

func TestErrorMapIsBoundedAndFollowsTheLayout(t *testing.T) {
	spoil := func(offset int) altered {
		return func(a *conformance.Answer) { a.Tensors["output"].Data[offset] = math.NaN() }
	}
	long := checkAltered(t, builtInCases(t, "shapes-encoder-long-float32"), spoil(531*6-1)).Cases[0].Divergence.Map
	assert.Equal(t, []int{531, 6, 64}, []int{long.Rows, long.Columns, len(long.Cells)})
	assert.True(t, math.IsInf(long.Cells[63][5], 1))

	sequenceFirst := builtInCases(t, "options-encoder-pre-seq-first-float32")
	cells := checkAltered(t, sequenceFirst, spoil((3*2+1)*12+7)).Cases[0].Divergence.Map.Cells
	assert.Equal(t, 7, slices.Index(cells[3], math.Inf(1)))
}

func TestGroupsShowTheCaseNearestItsThreshold(t *testing.T) {
	nan := conformance.Number(math.NaN())
	report := conformance.Report{Cases: []conformance.CaseResult{
		{Group: "a", Status: conformance.Skipped, MaxDiff: nan, Threshold: nan},
		{Group: "a", Status: conformance.Passed, MaxDiff: 5, Threshold: 100},
		{Group: "b", Status: conformance.Failed, MaxDiff: 3, Threshold: 2},
		{Group: "a", Status: conformance.Passed, MaxDiff: 1, Threshold: 2},
	}}
	report.Tally()
	assert.Empty(t, cmp.Diff([]conformance.Group{
		{Name: "a", Passed: 2, Skipped: 1, MaxDiff: 1, Threshold: 2},
		{Name: "b", Failed: 1, MaxDiff: 3, Threshold: 2},
	}, report.Groups))
	assert.Equal(t, conformance.VerdictFail, report.Verdict)
}
