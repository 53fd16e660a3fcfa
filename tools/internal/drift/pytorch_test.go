//go:build unix

package drift

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/tools/testenv"
)

// patched returns an interpreter whose PyTorch calls itself by another version, and has had patch applied.
func patched(t *testing.T, version, patch string) Version {
	t.Helper()
	dir := t.TempDir()
	program := fmt.Sprintf("import torch\nimport torch.nn.functional as F\ntorch.__version__ = type(torch.__version__)(%q)\n%s\n", version, patch)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "sitecustomize.py"), []byte(program), 0o644))
	wrapper := fmt.Sprintf("#!/bin/sh\nPYTHONPATH='%s' exec '%s' \"$@\"\n", dir, testenv.Python(t))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "python"), []byte(wrapper), 0o755))
	return Version{python: filepath.Join(dir, "python")}
}

const tanhGELU = "exact = F.gelu\nF.gelu = lambda x, approximate='none': exact(x, approximate='tanh')"

func builtin(t *testing.T, patterns ...string) []*suite.Case {
	t.Helper()
	recorded, err := suite.Load(fixtures.FS)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, recorded.Close()) })
	cases, err := BuiltinCases(recorded.Cases, patterns...)
	require.NoError(t, err)
	return cases
}

func TestPlantedChangeIsFoundWithItsStageAndAReproducer(t *testing.T) {
	// Every case that uses GELU draws dropout, so the reproducer has to replay the masks.
	cases := builtin(t, "decoder-p*-gelu-allmasks-train", "encoder-post-relu-nomask-eval")
	report, err := Bisect(t.Context(), Options{
		Versions:    []Version{patched(t, "9.0.0+cpu", ""), {python: "/bin/false"}, patched(t, "9.2.0.post1", tanhGELU)},
		Cases:       cases,
		Reproducers: t.TempDir(),
	})
	require.NoError(t, err)
	require.Equal(t, "9.0.0>9.2.0 behaviour x4", boundariesOf(report))
	boundary := report.Boundaries[0]
	assert.Equal(t, "activation", boundary.Stage)
	assert.Equal(t, []string{"/bin/false"}, boundary.Untested)
	assert.Greater(t, boundary.MaxDiff, boundary.Threshold)
	assert.Equal(t, 2, report.Passed)
	require.NotNil(t, boundary.Reproducer)
	assert.FileExists(t, boundary.Reproducer.File)
	assert.Contains(t, boundary.Reproducer.BadPrints, "9.2.0.post1: 0 NaN")
}

func TestFusedPathDisagreesWithPlainOnlyWhereItIsKnownTo(t *testing.T) {
	report, err := Bisect(t.Context(), Options{
		Versions: []Version{{python: testenv.Python(t)}}, Path: Both,
		Cases: builtin(t, "fusable", "gelu-module", "copied-decoder"),
	})
	require.NoError(t, err)
	require.Len(t, report.Boundaries, 1)
	assert.Equal(t, "linear2", report.Stage)
	assert.Contains(t, report.Boundaries[0].Summary, "silently wrong")
	assert.NotNil(t, report.Boundaries[0].Reproducer)
	gave := map[string]string{}
	for _, row := range report.Matrix {
		gave[row.Group] = row.Cells[0].Text + " " + row.Cells[1].Text
	}
	assert.Equal(t, map[string]string{"fusable": "ok ok", "gelu-module": "ok wrong", "copied-decoder": "wrong wrong"}, gave)
}

func writeFile(t *testing.T, text string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "script.py")
	require.NoError(t, os.WriteFile(file, []byte(text), 0o644))
	return file
}

func TestScriptThresholdFollowsItsOwnRounding(t *testing.T) {
	// The difference of two nearly equal products is small, and has the rounding error of large ones.
	file := writeFile(t, `
import sys, torch
torch.manual_seed(0)
x, w = torch.randn(8, 64), torch.randn(64, 64)
small = x @ w - (x * 1.005) @ w
torch.save({"small": small, "later": torch.nn.functional.gelu(x), "after": x.argmax(1)}, sys.argv[1])
`)
	workload := script{file: file, timeout: DefaultTimeout}
	outcomes, err := workload.run(t.Context(), &side{Version: Version{python: testenv.Python(t)}}, nil, measuring)
	require.NoError(t, err)
	results := outcomes[0].results
	require.Len(t, results, 3)
	assert.Equal(t, []string{"small", "later", "after"}, []string{results[0].name, results[1].name, results[2].name})
	assert.Greater(t, results[0].ownError, 50*results[0].ulp)
	assert.LessOrEqual(t, results[1].ownError, 2*results[1].ulp)
	assert.Zero(t, results[2].ownError, "integers must be equal")
}

func TestScriptThatFails(t *testing.T) {
	python := &side{Version: Version{python: testenv.Python(t)}}
	outcomes, err := script{file: writeFile(t, "x = 1\nraise ValueError('no')")}.run(t.Context(), python, nil, measuring)
	require.NoError(t, err)
	assert.Equal(t, &outcome{raised: "ValueError: no", raisedAt: "line 2"}, outcomes[0])

	_, err = script{file: writeFile(t, "")}.run(t.Context(), python, nil, measuring)
	assert.ErrorContains(t, err, "sys.argv[1]")
}

// A reproducer that holds the case's own tensors must give the output that was recorded for the case.
func TestExactReproducerComputesItsCase(t *testing.T) {
	python := &side{Version: Version{python: testenv.Python(t)}}
	b := &bisection{Options: Options{Path: Plain, Device: "cpu"}, sides: []*side{python}}
	for _, c := range builtin(t, "stacks-transformer-seq-first-float64", "options-decoder-post-nobias-train-float32") {
		text, err := b.writeScript(c, effect{}, true)
		require.NoError(t, err)
		got, _, err := script{file: writeFile(t, text)}.once(t.Context(), python, "--variable", suite.Output)
		require.NoError(t, err)
		require.Empty(t, got.raised)
		answer := conformance.Answer{Tensors: map[string]tensor.Tensor[float64]{suite.Output: got.results[0].Tensor}}
		assert.Equal(t, conformance.Passed, conformance.Compare(c, answer).Status, c.Name)
	}
}

func TestCUDAWithoutADeviceIsAClearError(t *testing.T) {
	python := Version{python: testenv.Python(t)}
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	_, err := Bisect(t.Context(), Options{Versions: []Version{python, python}, Cases: knownCases()[:1], Device: "cuda"})
	assert.ErrorContains(t, err, "finds no CUDA device")
}

func TestBuiltinCases(t *testing.T) {
	groups := func(cases []*suite.Case) (names []string) {
		for _, c := range cases {
			require.NoError(t, c.Config.Validate())
			names = append(names, c.Group)
		}
		return names
	}
	assert.Subset(t, groups(builtin(t)), knownGroups)
	ordinary := groups(builtin(t, Ordinary))
	assert.Greater(t, len(ordinary), 200)
	assert.False(t, slices.ContainsFunc(knownGroups, func(group string) bool { return slices.Contains(ordinary, group) }))

	_, err := BuiltinCases(nil, "fusable", "nothing-*")
	assert.ErrorContains(t, err, `matches "nothing-*"`)
	unmasked := knownCases()[0]
	unmasked.Config.Training, unmasked.Config.Dropout = true, 0.1
	assert.ErrorContains(t, checkCases([]*suite.Case{unmasked}), "no keep-masks")
}
