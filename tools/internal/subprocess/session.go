package subprocess

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
)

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
