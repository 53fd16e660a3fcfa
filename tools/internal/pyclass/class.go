// Package pyclass puts a PyTorch class under review with no adapter.
//
// Python imports the user's file, which runs it, and finds out how to build and call the class and what each
// parameter does. It then answers cases like any other implementation. It reports what it saw, and the verdict is
// reached in Go.
package pyclass

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Class says where a class is, and whatever cannot be inferred about it.
type Class struct {
	// File is a Python file, or the dotted name of a module.
	File, Name string
	// New and Call are Python expressions that build the class and call it. Empty ones are inferred.
	New, Call string
	// Stubs are modules that the file imports and the class does not need.
	Stubs []string
}

var dottedName = regexp.MustCompile(`^[\pL_][\pL\d_]*(\.[\pL_][\pL\d_]*)*$`)

// ParseClass reads "FILE.py:Class" or "package.module:Class".
func ParseClass(text string) (Class, error) {
	colon := strings.LastIndex(text, ":")
	class := Class{File: text[:max(colon, 0)], Name: text[colon+1:]}
	if strings.HasSuffix(class.File, ".ipynb") {
		return Class{}, fmt.Errorf("%s is a notebook. Save its code with jupyter nbconvert --to script, or call assert_parity in it", class.File)
	}
	isFile := strings.HasSuffix(class.File, ".py")
	if class.Name == "" || !isFile && !dottedName.MatchString(class.File) {
		return Class{}, fmt.Errorf("%q is not FILE.py:Class or package.module:Class, such as model.py:Block; a command goes after --", text)
	}
	if !isFile {
		return class, nil
	}
	_, err := os.Stat(class.File)
	return class, err
}

func (c Class) request() request {
	return request{"file": c.File, "class": c.Name, "new": c.New, "call": c.Call, "stubs": c.Stubs}
}

// Python is an interpreter with PyTorch. It holds one class and one reference at a time, each in a process of its
// own, so that nothing that a class's file does can reach the reference.
type Python struct {
	class, reference *session
}

// Start readies the interpreter, which may go for timeout without answering. log, if set, gets what it prints, and
// say is told what it is doing.
func Start(ctx context.Context, python string, timeout time.Duration, log io.Writer, say func(doing string)) *Python {
	start := func() (*subprocess.Session, error) {
		args, remove, err := subprocess.Python(python, "review.py")
		if err != nil {
			return nil, err
		}
		return subprocess.Process{Args: args, Log: log}.Start(ctx, remove)
	}
	if say == nil {
		say = func(string) {}
	}
	s := session{start: start, timeout: cmp.Or(timeout, subprocess.DefaultTimeout), say: say}
	return &Python{new(s), new(s)}
}

// Close ends the interpreter, and whatever the user's code started.
func (p *Python) Close() {
	p.class.close()
	p.reference.close()
}

// Load runs the class's file and examines the class. It returns the options for a review of p as that class.
func (p *Python) Load(class Class, options conformance.ReviewOptions) (conformance.ReviewOptions, error) {
	options = forOneBuild(options)
	found := description{Config: suite.Default(), Seen: suite.Default()}
	asked := request{"do": "examine", "candidate": class.request(), "settings": options.Settings.Values()}
	if err := p.class.open(p.class.timeout, "examining "+class.Name, asked, &found); err != nil {
		return options, err
	}
	return found.reviewOptions(class.Name, options)
}

// Run implements conformance.Implementation for the class that was loaded last.
func (p *Python) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	const mostBytes = 512 << 20 // a turn costs nothing, and files are quickest to write where others just were
	return subprocess.InTurns(ctx, cases, mostBytes, func(turn *subprocess.Turn) ([]conformance.Answer, error) {
		return p.class.answer(turn.Cases, turn.Dirs)
	})
}

// forOneBuild makes the architecture of the first recorded case a demand, and keeps the cases that share it.
func forOneBuild(options conformance.ReviewOptions) conformance.ReviewOptions {
	if len(options.Cases) == 0 {
		return options
	}
	first, keys := options.Cases[0].Config, suite.Keys(suite.Design, suite.Size)
	for _, key := range keys {
		isWritten := !reflect.ValueOf(first.Value(key)).IsZero() || key == "final_norm" && !first.IsLayer()
		if isWritten || slices.Contains([]string{"norm_first", "batch_first", "bias"}, key) {
			options.Settings = options.Settings.With(key, first.Value(key))
		}
	}
	options.Cases = slices.DeleteFunc(slices.Clone(options.Cases), func(c *suite.Case) bool {
		return slices.ContainsFunc(c.Config.Differences(first), func(key string) bool { return slices.Contains(keys, key) })
	})
	return options
}

// Miniature describes a small copy of a Hugging Face model.
type Miniature struct {
	Class      string `json:"class"`
	Parameters int    `json:"parameters"`
	// Changed has the old and the new value of each size in the config.
	Changed map[string][2]int `json:"changed"`
	// Tokenizer lists the files that were copied.
	Tokenizer []string `json:"tokenizer"`
}

// Shrink writes a miniature of a model into a folder, which must be new or empty.
func (p *Python) Shrink(name, out string) (made Miniature, err error) {
	err = p.reference.ask(patience*p.reference.timeout, "shrinking "+name, request{"do": "shrink", "name": name, "out": out}, &made)
	return made, err
}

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
