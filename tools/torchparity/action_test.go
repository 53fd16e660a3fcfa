//go:build unix

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestTheActionPassesInputsAsArguments runs the GitHub action's script as a runner would.
func TestTheActionPassesInputsAsArguments(t *testing.T) {
	dir := t.TempDir()
	write := func(name, script string) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+script), 0o700))
		return filepath.Join(dir, name)
	}
	binary := write("torchparity", `TORCHPARITY_TEST_ARGS=$(printf '%s\n' "$@") exec "$TEST_BINARY" -test.run='^TestAsTheBinary$'`)
	program := write("program", `for c in "$2"/*; do echo "given $1" > "$c/error.txt"; done`)
	self, err := os.Executable()
	require.NoError(t, err)

	cmd := exec.Command("bash", "../../.github/actions/review/review.sh", binary)
	cmd.Env = append(cmd.Environ(), "TEST_BINARY="+self, "RUNNER_TEMP="+dir,
		"GITHUB_OUTPUT="+filepath.Join(dir, "output"), "GITHUB_STEP_SUMMARY="+filepath.Join(dir, "summary"),
		"REVIEW_COMMAND="+program+" `date`;\n", "REVIEW_SET=layer=decoder, norm_first=true", "REVIEW_ARGUMENTS=--case=textbook*\n\n--timeout=30s\n")
	log, err := cmd.CombinedOutput()
	require.EqualError(t, err, "exit status 1", "%s", log)

	summary, err := os.ReadFile(filepath.Join(dir, "summary"))
	require.NoError(t, err)
	assert.Contains(t, string(summary), "textbook-decoder")
	assert.Contains(t, string(summary), "given \\`date\\`;")
	outputs, err := os.ReadFile(filepath.Join(dir, "output"))
	require.NoError(t, err)
	reports, found := strings.CutPrefix(strings.TrimSpace(string(outputs)), "verdict=fail\nreports=")
	require.True(t, found, "%s", outputs)
	for _, name := range []string{"report.html", "report.xml", "report.md", "report.json"} {
		assert.FileExists(t, filepath.Join(reports, name))
	}
}
