//go:build unix

package main

import (
	"bufio"
	"crypto/rand"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestAsTheBinary is main in a process of its own, for the test below.
func TestAsTheBinary(t *testing.T) {
	args, ok := os.LookupEnv("TORCHPARITY_TEST_ARGS")
	if !ok {
		t.Skip("run by another test")
	}
	os.Args = strings.Split("torchparity\n"+args, "\n")
	main()
}

func TestASignalLeavesNoChildAndNoFile(t *testing.T) {
	for _, sent := range []os.Signal{os.Interrupt, syscall.SIGTERM, syscall.SIGHUP} {
		if sent == syscall.SIGHUP && signal.Ignored(sent) {
			continue
		}
		dir := t.TempDir()
		args := []string{"review", "--verbose", "--json", "--html", filepath.Join(dir, "report.html"), "--", "sh", "-c", "echo $$; exec sleep 600"}
		cmd := exec.Command(os.Args[0], "-test.run=^TestAsTheBinary$")
		cmd.Env = append(cmd.Environ(), "TMPDIR="+dir, "TORCHPARITY_TEST_ARGS="+strings.Join(args, "\n"))
		var stdout strings.Builder
		cmd.Stdout = &stdout
		log, err := cmd.StderrPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		line, err := bufio.NewReader(log).ReadString('\n')
		require.NoError(t, err)
		child, err := strconv.Atoi(strings.TrimSpace(line))
		require.NoError(t, err)

		require.NoError(t, cmd.Process.Signal(sent))
		require.EqualError(t, cmd.Wait(), "exit status 2")
		assert.Equal(t, "interrupted", ended{stdout: stdout.String()}.object(t)["error"])
		assert.ErrorIs(t, syscall.Kill(child, 0), syscall.ESRCH)
		left, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Empty(t, left)
	}
}

func TestAfterAKillChildrenEndAndTheNextRunClearsUp(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	// The grandchild holds the pipe open for as long as it lives. It first lets its parent be put under watch.
	pipe := filepath.Join(t.TempDir(), "pipe")
	require.NoError(t, syscall.Mkfifo(pipe, 0o600))
	cmd := exec.Command(os.Args[0], "-test.run=^TestAsTheBinary$")
	args := []string{"review", "--case", "textbook*", "--", "sh", "-c", `{ sleep 1; echo started; sleep 60; echo survived; } >"$0" & wait`, pipe}
	cmd.Env = append(cmd.Environ(), "TORCHPARITY_TEST_ARGS="+strings.Join(args, "\n"))
	require.NoError(t, cmd.Start())
	held, err := os.Open(pipe)
	require.NoError(t, err)
	defer held.Close()
	lines := bufio.NewScanner(held)
	require.True(t, lines.Scan())

	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
	assert.False(t, lines.Scan(), lines.Text())
	commandLine(t, "review", "--case", "textbook*", "--", "true")
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestAnExportClearsWhatAKilledOneLeft(t *testing.T) {
	dir := t.TempDir()
	export := []string{"review", "--case", "textbook*", "--export", dir}
	staging := filepath.Join(dir, "."+rand.Text()+".partial")
	for range 2 { // before any case was moved out, and after
		require.NoError(t, os.MkdirAll(filepath.Join(staging, "half"), 0o700))
		fileCommand(t, exitConforms, export...)
		assert.NoDirExists(t, staging)
	}
	cases, err := os.ReadDir(dir)
	require.NoError(t, err)
	answer := filepath.Join(dir, cases[0].Name(), "outputs.safetensors")
	require.NoError(t, errors.Join(os.Mkdir(staging, 0o700), os.WriteFile(answer, nil, 0o600)))
	assert.Contains(t, fileCommand(t, exitCouldNotRun, export...), "not empty")
	assert.FileExists(t, answer)
}
