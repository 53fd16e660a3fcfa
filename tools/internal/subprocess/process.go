package subprocess

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/torchparity/torchparity/pyref"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

const (
	// grace is how long an interrupted process has to clean up before its group is killed.
	grace = 2 * time.Second
	// tailBytes and tailLines bound what is kept of a process's output.
	tailBytes = 4096
	tailLines = 20
)

// Process is a child process that cannot outlive its run: whatever it starts ends with it.
// No shell reads its arguments.
type Process struct {
	Args    []string
	Env     []string      // KEY=value entries, added to the caller's environment
	Timeout time.Duration // zero sets no deadline
	Stdout  io.Writer     // if set, takes standard output, which is then no part of the log
	Log     io.Writer     // if set, gets a copy of the log as it is written

	stdin *os.File // a Session's requests; otherwise standard input is empty
}

// Failure is the error of a process that started and did not end well.
type Failure struct {
	Program string
	Reason  error  // an *exec.ExitError, or why the process was stopped
	Tail    string // the end of its output
}

func (f *Failure) Error() string {
	if f.Tail == "" {
		return fmt.Sprintf("%s: %v", f.Program, f.Reason)
	}
	return fmt.Sprintf("%s: %v\nits output ended:\n    %s", f.Program, f.Reason, strings.ReplaceAll(f.Tail, "\n", "\n    "))
}

func (f *Failure) Unwrap() error { return f.Reason }

// Run runs the process to its end and returns the last lines of its output.
// When the deadline passes or ctx ends, the process group is interrupted and then killed.
func (p Process) Run(ctx context.Context) (tail string, err error) {
	if len(p.Args) == 0 {
		return "", errors.New("no command to run")
	}
	if p.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, p.Timeout, fmt.Errorf("stopped at its deadline of %v", p.Timeout))
		defer cancel()
	}
	log := &tailWriter{copy: p.Log}
	cmd := exec.CommandContext(ctx, p.Args[0], p.Args[1:]...)
	cmd.Env = append(cmd.Environ(), p.Env...)
	cmd.Stdout, cmd.Stderr = cmp.Or[io.Writer](p.Stdout, log), log
	if p.stdin != nil {
		cmd.Stdin = p.stdin
	}
	cmd.WaitDelay = grace

	endGroup, err := startGroup(cmd)
	if err != nil {
		return "", fmt.Errorf("cannot start %s: %w", p.Args[0], err)
	}
	err = cmd.Wait()
	endGroup()
	// ErrWaitDelay only says that something left running in the background still held the log open.
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return log.String(), nil
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return log.String(), &Failure{Program: p.Args[0], Reason: err, Tail: log.String()}
}

// tailWriter keeps the end of what is written to it, so a program can print without limit.
// It needs no lock: exec.Cmd writes to it from one goroutine, which Wait waits for.
type tailWriter struct {
	end  []byte
	copy io.Writer
}

func (t *tailWriter) Write(p []byte) (int, error) {
	if t.copy != nil {
		_, _ = t.copy.Write(p) // a closed terminal is no reason to fail the child
	}
	t.end = append(t.end, p[max(0, len(p)-tailBytes):]...)
	t.end = t.end[max(0, len(t.end)-tailBytes):]
	return len(p), nil
}

func (t *tailWriter) String() string {
	lines := strings.Split(readable(t.end), "\n")
	return strings.Join(lines[max(0, len(lines)-tailLines):], "\n")
}

// readable turns what a program wrote into trimmed UTF-8 with plain line ends.
func readable(raw []byte) string {
	text := strings.ToValidUTF8(string(raw), "\uFFFD")
	return strings.TrimSpace(strings.ReplaceAll(text, "\r\n", "\n"))
}

// Session is a process that stays alive, and answers each line of JSON on its standard input with one
// on its standard output. It saves importing PyTorch again for every request.
type Session struct {
	requests *os.File
	replies  *json.Decoder
	stop     context.CancelCauseFunc
	ended    chan struct{}
}

// Start runs p as a session. cleanUp is called once the process has ended, or if it cannot begin.
func (p Process) Start(ctx context.Context, cleanUp func()) (*Session, error) {
	stdin, requests, err := os.Pipe()
	if err != nil {
		cleanUp()
		return nil, err
	}
	replies, stdout := io.Pipe()
	p.stdin, p.Stdout = stdin, stdout
	ctx, stop := context.WithCancelCause(ctx)
	s := &Session{requests: requests, replies: json.NewDecoder(replies), stop: stop, ended: make(chan struct{})}
	// A reply that nobody waits for must not keep the process from being reaped.
	context.AfterFunc(ctx, func() { _, _ = io.Copy(io.Discard, replies) })
	go func() {
		defer close(s.ended)
		defer cleanUp()
		tail, err := p.Run(ctx)
		_ = stdin.Close()
		stdout.CloseWithError(cmp.Or[error](err, &Failure{Program: p.Args[0], Reason: errors.New("exit status 0"), Tail: tail}))
	}()
	return s, nil
}

// Ask sends one request and decodes its reply. If the process has ended, the error says how.
func (s *Session) Ask(request, reply any) error {
	_ = json.NewEncoder(s.requests).Encode(request) // if this fails, reading the reply says why
	return s.Receive(reply)
}

// Receive decodes a further reply to the last request.
func (s *Session) Receive(reply any) error { return s.replies.Decode(reply) }

// Stop ends the process from any goroutine. A waiting Ask fails with the cause.
func (s *Session) Stop(cause error) { s.stop(cause) }

// Close ends the process, and waits for it.
func (s *Session) Close() {
	_ = s.requests.Close()
	s.stop(nil)
	<-s.ended
}

// Python unpacks pyref's programs into a temporary folder and returns the command line that runs one of them,
// such as "dump.py", under the given interpreter. The caller appends its arguments, and calls remove when
// the program has ended.
func Python(python, program string) (args []string, remove func(), err error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, nil, err
	}
	// The program lies beside the package, whose modules then take no name that a user's could have.
	unpacked, path := filepath.Join(dir, "pyref"), filepath.Join(dir, program)
	if err := cmp.Or(os.CopyFS(unpacked, pyref.FS), os.Rename(filepath.Join(unpacked, program), path)); err != nil {
		remove()
		return nil, nil, err
	}
	return []string{python, path}, remove, nil
}
