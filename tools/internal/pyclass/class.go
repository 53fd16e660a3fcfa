// Package pyclass puts a PyTorch class under review with no adapter.
//
// Python imports the user's file, which runs it, and finds out how to build and call the class and what each
// parameter does. It then answers cases like any other implementation. It reports what it saw, and the verdict is
// reached in Go.
package pyclass

import (
	"cmp"
	"context"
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
