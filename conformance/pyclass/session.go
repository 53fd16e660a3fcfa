package pyclass

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/torchparity/torchparity/conformance/subprocess"
	"github.com/torchparity/torchparity/pyref"
)

// session is a running pyref/review.py. It stays for the whole review, since importing PyTorch takes longer
// than all the rest.
type session struct {
	requests *os.File
	replies  *json.Decoder
	timeout  time.Duration
	stop     context.CancelCauseFunc
	ended    chan struct{}
}

func startSession(ctx context.Context, python string, timeout time.Duration, log io.Writer) (*session, error) {
	args, remove, err := pyref.Command(python, "review.py")
	if err != nil {
		return nil, err
	}
	stdin, requests, err := os.Pipe()
	if err != nil {
		remove()
		return nil, err
	}
	replies, stdout := io.Pipe()
	ctx, stop := context.WithCancelCause(ctx)
	s := &session{requests: requests, replies: json.NewDecoder(replies), timeout: timeout, stop: stop, ended: make(chan struct{})}
	// A reply that nobody waits for must not keep the process from being reaped.
	context.AfterFunc(ctx, func() { _, _ = io.Copy(io.Discard, replies) })
	go func() {
		defer close(s.ended)
		defer remove()
		tail, err := subprocess.Process{Args: args, Stdin: stdin, Stdout: stdout, Log: log}.Run(ctx)
		_ = stdin.Close()
		stdout.CloseWithError(cmp.Or[error](err, &subprocess.Failure{Program: python, Reason: errors.New("exit status 0"), Tail: tail}))
	}()
	return s, nil
}

// ask sends one request and reads its reply. Doing says what Python was at, should it hang or crash.
func (s *session) ask(doing string, request, reply any) error {
	deadline := time.AfterFunc(s.timeout, func() {
		s.stop(fmt.Errorf("timed out after %v (--timeout allows longer)", s.timeout))
	})
	defer deadline.Stop()

	// If Python has gone, reading the reply says why.
	_ = json.NewEncoder(s.requests).Encode(request)
	var raw json.RawMessage
	if err := s.replies.Decode(&raw); err != nil {
		return fmt.Errorf("%s: %w", doing, err)
	}
	var refusal struct {
		Error string `json:"error"`
	}
	if err := json.Unmarshal(raw, &refusal); err != nil {
		return err
	}
	if refusal.Error != "" {
		return errors.New(refusal.Error)
	}
	return json.Unmarshal(raw, reply)
}

func (s *session) close() {
	_ = s.requests.Close()
	s.stop(nil)
	<-s.ended
}
