package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/tools/testenv"
)

// reviewReport runs `torchparity review --json` and requires an exit status.
func reviewReport(t *testing.T, wantStatus int, args ...string) conformance.Report {
	t.Helper()
	var stdout, stderr bytes.Buffer
	status := execute(t.Context(), append([]string{"review", "--json"}, args...), &stdout, &stderr)
	require.Equal(t, wantStatus, status, stderr.String())
	var r conformance.Report
	require.NoError(t, json.Unmarshal(stdout.Bytes(), &r))
	return r
}

// classFile writes a Python file and returns FILE.py:Block.
func classFile(t *testing.T, source string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "my block.py")
	require.NoError(t, os.WriteFile(path, []byte(source), 0o666))
	return path + ":Block"
}

func TestReviewRefusesBadUsage(t *testing.T) {
	for message, args := range map[string][]string{
		"takes one of":                {},
		"--export DIR and --answers":  {"--export", "cases", "--", "program"},
		"review -- python adapter.py": {"python", "adapter.py"},
		"is not FILE.py:Class":        {"model.py"},
		"no-such-file.py":             {"no-such-file.py:Block"},
		"--new is for":                {"--new", "Block()", "--", "program"},
		"unknown key":                 {"--set", "depth=2", "--", "program"},
		"--fixtures":                  {"--fixtures", t.TempDir(), "--", "program"},
		"matches no case":             {"--case", "nothing*", "--", "program"},
		"--timeout":                   {"--timeout", "0s", "--", "program"},
	} {
		assert.Contains(t, reviewReport(t, exitCouldNotRun, args...).Error, message)
	}
}

func TestReviewJudgesExportedCasesLater(t *testing.T) {
	python, dir := testenv.Python(t), t.TempDir()
	adapter, cases := filepath.Join(dir, "adapter"), filepath.Join(dir, "cases")
	require.Equal(t, exitConforms, execute(t.Context(), []string{"init", "python", adapter}, new(bytes.Buffer), new(bytes.Buffer)))
	const set = "--set=layer=encoder,norm_first=true,activation=gelu"

	reviewReport(t, exitConforms, set, "--export", cases)
	assert.Contains(t, reviewReport(t, exitCouldNotRun, set, "--answers", cases).Error, "has an answer")
	log, err := exec.CommandContext(t.Context(), python, filepath.Join(adapter, "adapter.py"), cases).CombinedOutput()
	require.NoError(t, err, string(log))
	assert.Positive(t, reviewReport(t, exitConforms, set, "--answers", cases).Passed)
}

func TestReviewOfAClass(t *testing.T) {
	python := testenv.Python(t)
	// Saved with a byte order mark and Windows line ends.
	class := classFile(t, "\uFEFFfrom torch import nn\r\nprint('loading')\r\n\r\n"+
		"class Block(nn.TransformerEncoderLayer):\r\n"+
		"    def __init__(self, dim, heads):\r\n"+
		"        super().__init__(dim, heads, 40, activation=nn.GELU('tanh'), batch_first=True)\r\n")

	r := reviewReport(t, exitDiffers, class, "--python", python)
	require.Len(t, r.Findings, 1)
	assert.Equal(t, "gelu-tanh", r.Findings[0].ID)
	assert.Equal(t, 40, r.Config.DimFeedforward)
	reviewReport(t, exitConforms, class, "--allow", "gelu-tanh")

	entries, err := os.ReadDir(filepath.Dir(class))
	require.NoError(t, err)
	assert.Len(t, entries, 1, "a review leaves nothing beside the user's file")
}

func TestReviewOfAClassAgainstRecordedCases(t *testing.T) {
	testenv.Python(t)
	class := classFile(t, "from torch.nn import TransformerDecoderLayer as Block\n")
	r := reviewReport(t, exitConforms, class, "--fixtures", "../../fixtures", "--set", "layer=decoder,norm_first=true,activation=gelu,batch_first=true")
	assert.Greater(t, r.Passed, 20)
}

func TestReviewOfAClassThatEndsPython(t *testing.T) {
	testenv.Python(t)
	class := classFile(t, "import os\nclass Block:\n    print('last words', flush=True)\n    os._exit(3)\n")
	assert.Regexp(t, `(?s)examining Block.*exit status 3.*last words`, reviewReport(t, exitCouldNotRun, class).Error)

	class = classFile(t, "import time\nclass Block:\n    time.sleep(600)\n")
	assert.Contains(t, reviewReport(t, exitCouldNotRun, class, "--timeout", "100ms").Error, "timed out")
}
