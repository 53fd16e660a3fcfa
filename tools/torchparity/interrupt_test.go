//go:build unix

package main

import (
	"bufio"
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
