package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/tools/testenv"
)

func requireAdapterPasses(t *testing.T, command ...string) (skipped any) {
	t.Helper()
	e := commandLine(t, append([]string{"review", "--json", "--"}, command...)...)
	fields := e.object(t)
	require.Equal(t, "pass", fields["verdict"], "%v %v", fields["error"], fields["findings"])
	assert.Equal(t, exitConforms, e.status)
	return fields["skipped"]
}

func requireAdapterPassesInHalf(t *testing.T, command ...string) {
	t.Helper()
	for _, dtype := range []string{"bfloat16", "float16"} {
		set := "layer=encoder,norm_first=true,d_model=16,nhead=2,dim_feedforward=20,batch=2,seq=5,dtype=" + dtype
		e := commandLine(t, append([]string{"review", "--set", set, "--"}, command...)...)
		require.Equal(t, exitConforms, e.status, e.stdout+e.stderr)
	}
}

func TestTheGoAdapterPassesOutsideTheModule(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "my adapter")
	require.Equal(t, exitConforms, commandLine(t, "init", "go", dir).status)
	build := func() string {
		cmd := exec.Command("go", "build", "-C", dir, "-o", "adapter.exe")
		cmd.Env = append(cmd.Environ(), "GOPROXY=off", "GOWORK=off")
		log, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", log)
		return filepath.Join(dir, "adapter.exe")
	}
	assert.Zero(t, requireAdapterPasses(t, build()))

	// As its comment offers.
	source, err := os.ReadFile(filepath.Join(dir, "block.go"))
	require.NoError(t, err)
	single := strings.Replace(string(source), "type Real float64", "type Real float32", 1)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "block.go"), []byte(single), 0o600))
	adapter := build()
	assert.NotZero(t, requireAdapterPasses(t, adapter))
	requireAdapterPassesInHalf(t, adapter)
}

func TestThePythonAdapterPassesAndSkipsVariants(t *testing.T) {
	python, dir := testenv.Python(t), t.TempDir()
	require.Equal(t, exitConforms, commandLine(t, "init", "python", dir).status)
	assert.Zero(t, requireAdapterPasses(t, python, filepath.Join(dir, "adapter.py")))
	requireAdapterPassesInHalf(t, python, filepath.Join(dir, "adapter.py"))

	e := commandLine(t, "review", "--set", "norm=rms", "--", python, filepath.Join(dir, "adapter.py"))
	assert.Equal(t, exitCouldNotRun, e.status)
	assert.Contains(t, e.stdout+e.stderr, "does not know norm")
}

func TestTheRustAdapterPasses(t *testing.T) {
	if _, err := exec.LookPath("cargo"); err != nil {
		t.Skip("needs cargo")
	}
	dir := t.TempDir()
	require.Equal(t, exitConforms, commandLine(t, "init", "rust", dir).status)
	build := exec.Command("cargo", "build", "--release", "--target-dir", "target")
	build.Dir, build.Env = dir, append(os.Environ(), "RUSTFLAGS=--deny warnings")
	log, err := build.CombinedOutput()
	require.NoError(t, err, "%s", log)
	adapter := filepath.Join(dir, "target", "release", "adapter")
	assert.Zero(t, requireAdapterPasses(t, adapter))
	requireAdapterPassesInHalf(t, adapter)
}

func TestInitChangesNoExistingFile(t *testing.T) {
	dir := t.TempDir()
	mine := filepath.Join(dir, "main.go")
	require.NoError(t, os.WriteFile(mine, []byte("mine"), 0o600))
	e := commandLine(t, "init", "go", dir)
	assert.Equal(t, exitCouldNotRun, e.status)
	assert.Contains(t, e.stderr, "main.go already exists")

	left, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	assert.Equal(t, []string{mine}, left)
	content, err := os.ReadFile(mine)
	require.NoError(t, err)
	assert.Equal(t, "mine", string(content))
}

func TestInitInsideAModuleAddsNoGoMod(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.mod"), []byte("module mine\n"), 0o600))
	adapter := filepath.Join(dir, "cmd", "adapter")
	assert.Len(t, commandLine(t, "init", "go", adapter, "--json").object(t)["files"], 3)
	assert.NoFileExists(t, filepath.Join(adapter, "go.mod"))
	assert.Equal(t, exitCouldNotRun, commandLine(t, "init", "fortran", dir).status)
}
