//go:build unix

package subprocess_test

import (
	"context"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// script is a program under test, written in the shell. $1 is the folder of cases.
func script(text string) *subprocess.Command {
	return &subprocess.Command{Args: []string{"sh", "-c", text, "script"}}
}

// echoing answers the case in $c with its own inputs, among which the test cases keep an "output".
const echoing = `cp "$c/inputs.safetensors" "$c/outputs.safetensors"`

func forEachCase(body string) *subprocess.Command {
	return script(`for c in "$1"/*; do ` + body + `; done`)
}

func TestOneProcessAnswersEveryCaseInOrder(t *testing.T) {
	cases := makeCases("zebra", "apple", "apple")
	answers, err := forEachCase(`basename "$c"; `+echoing).Run(t.Context(), cases)
	require.NoError(t, err)
	for i, answer := range answers {
		assert.Equal(t, []float64{float64(i), 0.5}, answer.Tensors["output"].Data)
		assert.Equal(t, "float32", answer.DType)
		assert.Equal(t, "001of3-zebra-float32\n002of3-apple-float32\n003of3-apple-float32", answer.Log)
	}
}

func TestTheFolderIsRemoved(t *testing.T) {
	answers, err := script(`echo "$1"; for c in "$1"/*; do `+echoing+`; done`).Run(t.Context(), makeCases("a"))
	require.NoError(t, err)
	_, err = os.Stat(answers[0].Log)
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func TestACrashIsBlamedOnItsCaseWhateverTheOrder(t *testing.T) {
	for name, listing := range map[string]string{"forwards": "ls -d", "backwards": "ls -dr"} {
		t.Run(name, func(t *testing.T) {
			program := script(`for c in $(` + listing + ` "$1"/*); do case $c in *poison*) echo index out of range >&2; exit 3;; esac; ` + echoing + `; done`)
			answers, err := program.Run(t.Context(), makeCases("a", "b", "poison", "c", "d"))
			require.NoError(t, err)
			for i, answer := range answers {
				if i != 2 {
					assert.NoError(t, answer.Err)
				}
			}
			assert.ErrorContains(t, answers[2].Err, "crashed on this case (exit status 3)")
			assert.Equal(t, "index out of range", answers[2].Log)
		})
	}
}

func TestACrashThatDoesNotRepeatStillFails(t *testing.T) {
	program := script(`n=0; for c in "$1"/*; do n=$((n+1)); [ $n = 3 ] && kill -SEGV $$; ` + echoing + `; done; exit 0`)
	answers, err := program.Run(t.Context(), makeCases("a", "b", "c", "d"))
	require.NoError(t, err)
	assert.ErrorContains(t, answers[2].Err, "not when started again")
}

func TestAProgramThatCannotBeCheckedIsAnError(t *testing.T) {
	for want, program := range map[string]*subprocess.Command{
		"cannot start no-such-program": {Args: []string{"no-such-program"}},
		"no command":                   {},
		"answered none of 9 cases, of which the first is a-float32 (exit status 1)\nits output ended:\n    no module named numpy": script(`echo no module named numpy; exit 1`),
		"exit status 0; it is given their folder":              script(`true`),
		"answered every case, and then failed (exit status 4)": script(`for c in "$1"/*; do ` + echoing + `; done; exit 4`),
	} {
		_, err := program.Run(t.Context(), makeCases(strings.Split("abcdefghi", "")...))
		assert.ErrorContains(t, err, want)
	}
}

func TestAMissingAnswerFailsItsCaseWithTheLog(t *testing.T) {
	cases := makeCases("a", "forgotten")
	r, err := conformance.Check(t.Context(), forEachCase(`case $c in *forgotten*) echo passing over; continue;; esac; `+echoing), cases)
	require.NoError(t, err)
	assert.Contains(t, r.Cases[1].Message, "no answer")
	assert.Equal(t, "passing over", r.Cases[1].Log)
}

// stubborn leaves behind a grandchild that ignores interrupts, and writes its pid to $PID.
const stubborn = `(trap '' INT TERM; exec sleep 600) >/dev/null 2>&1 & echo $! > "$PID"; `

func requireEnded(t *testing.T, pidFile string) {
	t.Helper()
	text, err := os.ReadFile(pidFile)
	require.NoError(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		state, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat") // a container may never reap an orphan
		return syscall.Kill(pid, 0) != nil || strings.Contains(string(state), ") Z ")
	}, 20*time.Second, 10*time.Millisecond)
}

func TestAHangNamesTheCaseAndEndsTheWholeGroup(t *testing.T) {
	t.Parallel()
	pidFile := filepath.Join(t.TempDir(), "pid")
	program := script(stubborn + `for c in "$1"/*; do case $c in *stuck*) echo waiting; trap '' INT; sleep 600;; esac; ` + echoing + `; done`)
	program.Env, program.Timeout = []string{"PID=" + pidFile}, 2*time.Second
	_, err := program.Run(t.Context(), makeCases("a", "stuck", "c"))
	require.ErrorContains(t, err, "answered 1 of 3 cases, then went 2s with stuck-float32 the first still to answer")
	assert.ErrorContains(t, err, "waiting")
	requireEnded(t, pidFile)
}

func TestAHangKeepsTheAnswersBeforeIt(t *testing.T) {
	t.Parallel()
	program := forEachCase(`case $c in *stuck*) sleep 600;; esac; ` + echoing)
	program.Timeout = 2 * time.Second
	answers, err := program.Run(t.Context(), makeCases("a", "stuck"))
	require.ErrorContains(t, err, "timed out")
	assert.NotEmpty(t, answers[0].Tensors)
	assert.False(t, answers[1].IsGiven())
}

func TestEachAnswerRenewsTheDeadline(t *testing.T) {
	t.Parallel()
	program := forEachCase(`sleep 0.3; ` + echoing)
	program.Timeout = 2 * time.Second
	_, err := program.Run(t.Context(), makeCases(strings.Split("abcdefghij", "")...))
	assert.NoError(t, err)
}

func TestNothingOutlivesAProcess(t *testing.T) {
	pidFile := filepath.Join(t.TempDir(), "pid")
	_, err := subprocess.Process{Args: []string{"sh", "-c", stubborn}, Env: []string{"PID=" + pidFile}}.Run(t.Context())
	require.NoError(t, err)
	requireEnded(t, pidFile)
}

// cancelOnWrite cancels once the process has shown that it runs.
type cancelOnWrite context.CancelFunc

func (cancel cancelOnWrite) Write(p []byte) (int, error) {
	cancel()
	return len(p), nil
}

func TestCancellingLetsAProcessCleanUp(t *testing.T) {
	// With a handler here, the shell can trap the interrupt even if the tests were started with it ignored.
	ctx, cancel := signal.NotifyContext(t.Context(), os.Interrupt)
	defer cancel()
	tail, err := subprocess.Process{
		Args: []string{"sh", "-c", `trap 'echo cleaned; exit 1' INT; echo started; while :; do sleep 0.05; done`}, Log: cancelOnWrite(cancel),
	}.Run(ctx)
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, "started\ncleaned", tail)
}

func TestOnlyTheEndOfALogIsKept(t *testing.T) {
	var stdout strings.Builder
	tail, err := subprocess.Process{Args: []string{"sh", "-c", `echo result; seq 200000 >&2`}, Stdout: &stdout}.Run(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "result\n", stdout.String())
	assert.True(t, strings.HasPrefix(tail, "199981\n") && strings.HasSuffix(tail, "\n200000"), tail)
}

func TestAPipeForAnAnswerDoesNotBlock(t *testing.T) {
	for _, name := range []string{"outputs.safetensors", "skip.txt", "error.txt"} {
		dir := t.TempDir()
		require.NoError(t, syscall.Mkfifo(filepath.Join(dir, name), 0o600))
		assert.ErrorContains(t, subprocess.ReadAnswer(dir, makeCases("a")[0]).Err, name+" is not a regular file")
	}
}
