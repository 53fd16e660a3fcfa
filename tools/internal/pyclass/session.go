package pyclass

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// session is a running pyref/review.py. It stays for the whole review, since importing PyTorch takes longer
// than all the rest.
type session struct {
	*subprocess.Session
	timeout time.Duration
}

func startSession(ctx context.Context, python string, timeout time.Duration, log io.Writer) (*session, error) {
	args, remove, err := subprocess.Python(python, "review.py")
	if err != nil {
		return nil, err
	}
	started, err := subprocess.Process{Args: args, Log: log}.Start(ctx, remove)
	if err != nil {
		return nil, err
	}
	return &session{started, timeout}, nil
}

// ask sends one request and reads its reply. Doing says what Python was at, should it hang or crash.
func (s *session) ask(doing string, request, reply any) error {
	return s.askWithin(s.timeout, doing, request, reply)
}

func (s *session) askWithin(timeout time.Duration, doing string, request, reply any) error {
	deadline := time.AfterFunc(timeout, func() {
		s.Stop(fmt.Errorf("timed out after %v (--timeout allows longer)", timeout))
	})
	defer deadline.Stop()

	var raw json.RawMessage
	err := s.Ask(request, &raw)
	for err == nil && string(raw) == "null" { // the class has answered one of many calls
		deadline.Reset(timeout)
		err = s.Receive(&raw)
	}
	if err != nil {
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
