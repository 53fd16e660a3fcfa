package pyclass

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// session is a pyref/review.py. It stays for the whole review, since importing PyTorch takes longer than all the rest.
// It starts when it is first asked, and again after a hang or a crash.
type session struct {
	start   func() (*subprocess.Session, error)
	process *subprocess.Session
	timeout time.Duration
	say     func(doing string)
	// opening is the request that loaded what it holds.
	opening request
}

// request is the name of one of review.py's methods, under "do", and its arguments.
type request = map[string]any

// A reference may have to be downloaded, and is run many times in one request.
const patience = 30

// open sends a request that loads a class or a reference, in place of what was held.
func (s *session) open(timeout time.Duration, doing string, opening request, reply any) error {
	s.opening = nil
	err := s.ask(timeout, doing, opening, reply)
	s.opening = opening
	return err
}

// ask sends one request and reads its reply. Doing says what Python was at, should it hang or crash.
func (s *session) ask(timeout time.Duration, doing string, asked request, reply any) (err error) {
	if s.process == nil {
		if s.process, err = s.start(); err == nil && s.opening != nil {
			err = s.ask(patience*s.timeout, "starting Python again", s.opening, &struct{}{})
		}
		if err != nil {
			return err
		}
	}
	s.say(doing)
	process := s.process
	deadline := time.AfterFunc(timeout, func() {
		process.Stop(fmt.Errorf("timed out after %v (--timeout allows longer)", timeout))
	})
	defer deadline.Stop()

	var raw json.RawMessage
	err = process.Ask(asked, &raw)
	for err == nil && string(raw) == "null" { // the class has answered one of many calls
		deadline.Reset(timeout)
		err = process.Receive(&raw)
	}
	if err != nil {
		s.close()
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
	if s.process != nil {
		s.process.Close()
		s.process = nil
	}
}

// raised is an exception of the class.
type raised struct {
	Text   string           `json:"text"`
	Source arch.Origin      `json:"source"`
	Sign   conformance.Sign `json:"sign"`
}

// answer has the class answer each case into its folder. If Python hangs or dies, the last answer has that error.
func (s *session) answer(cases []*suite.Case, dirs []string) (answers []conformance.Answer, err error) {
	for i, c := range cases {
		var reply struct {
			Skip   string  `json:"skip"`
			Raised *raised `json:"raised"`
			// NotFinite is the line at which an output's NaN or infinity began.
			NotFinite arch.Origin `json:"not_finite"`
		}
		asked := request{"do": "answer", "folder": dirs[i], "name": c.Name, "dtype": c.Config.DType, "first": i == 0}
		if err := s.ask(s.timeout, "answering "+c.ID(), asked, &reply); err != nil {
			return append(answers, conformance.Answer{Err: err}), err
		}
		answer := conformance.Answer{Skip: reply.Skip}
		if reply.Raised != nil {
			answer = conformance.Answer{Err: errors.New(reply.Raised.Text), Raised: reply.Raised.Source, Sign: reply.Raised.Sign}
		} else if reply.Skip == "" {
			answer = subprocess.ReadAnswer(dirs[i], c)
			answer.Raised = reply.NotFinite
		}
		answer.Others = map[string]map[string]tensor.Tensor[float64]{}
		for key, value := range answer.Tensors {
			if way, name, isOther := strings.Cut(key, "/"); isOther && strings.HasPrefix(way, "way") {
				if delete(answer.Tensors, key); answer.Others[way] == nil {
					answer.Others[way] = map[string]tensor.Tensor[float64]{}
				}
				answer.Others[way][name] = value
			}
		}
		answers = append(answers, answer)
	}
	return answers, nil
}
