// Package ggufrun makes a GGUF file an implementation under test. llama.cpp runs it, in a process of its own.
package ggufrun

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"time"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/gguffile"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Environment is what llama.cpp is installed in, apart from PyTorch.
var Environment = pyenv.Spec{Packages: []string{"llama-cpp-python", "gguf"}}

const program = "run_gguf.py"

// File is a GGUF file as a [conformance.Converted].
type File struct {
	*gguffile.File
	// Python has the binding that runs the file. Reader has all the packages of Environment, and measures its tensors.
	Python, Reader string
	// Checkpoint is the folder of the model that it was converted from.
	Checkpoint string
	Timeout    time.Duration
	Log        io.Writer

	loaded struct {
		Build      string `json:"build"`
		Vocabulary int    `json:"vocabulary"`
	}
}

var loadError = regexp.MustCompile(`error loading model: (.*)`)

// Load checks that llama.cpp takes the file.
func (f *File) Load(ctx context.Context) error {
	log, err := f.ask(ctx, f.Python, f.Timeout, &f.loaded, "describe", f.Paths[0])
	if err != nil || f.loaded.Vocabulary > 0 {
		return err
	}
	if parts := loadError.FindStringSubmatch(log); parts != nil {
		log = parts[1]
	}
	return fmt.Errorf("llama.cpp (%s) cannot load %s: %s\nIf another build can, give its interpreter to --gguf-python", f.loaded.Build, f.Paths[0], log)
}

// Run implements conformance.Implementation.
func (f *File) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	logits, width := cases[0].Expected[0].Value.Shape, cases[0].Module.DModel
	stated := f.Metadata[f.Metadata["general.architecture"]+".embedding_length"]
	if logits[len(logits)-1] != f.loaded.Vocabulary || width > 0 && stated != strconv.Itoa(width) {
		return nil, fmt.Errorf("the two are not of one size: the file has a vocabulary of %d and a width of %s, and the reference %d and %d",
			f.loaded.Vocabulary, stated, logits[len(logits)-1], width)
	}
	args, remove, err := subprocess.Python(f.Python, program)
	if err != nil {
		return nil, err
	}
	defer remove()
	return (&subprocess.Command{Args: append(args, "answer", f.Paths[0]), Timeout: f.Timeout, Log: f.Log}).Run(ctx, cases)
}

// Contents implements conformance.Converted.
func (f *File) Contents(ctx context.Context) (conformance.Contents, error) {
	contents := conformance.Contents{Metadata: f.Metadata, Runtime: fmt.Sprintf("llama.cpp (%s) in %s", f.loaded.Build, f.Python)}
	// The work grows with the file, so each billion weights get a time-out of their own.
	timeout := f.Timeout * time.Duration(2+f.Tensors.Elements()/1e9)
	_, err := f.ask(ctx, f.Reader, timeout, &contents.Tensors, append([]string{"measure", f.Checkpoint}, f.Paths...)...)
	return contents, err
}

// StatesPrecision implements conformance.Converted.
func (*File) StatesPrecision() {}

// ask runs one command of the program, decodes what it prints, and returns the end of its log.
func (f *File) ask(ctx context.Context, python string, timeout time.Duration, reply any, command ...string) (log string, err error) {
	args, remove, err := subprocess.Python(python, program)
	if err != nil {
		return "", err
	}
	defer remove()
	var printed bytes.Buffer
	if log, err = (subprocess.Process{Args: append(args, command...), Timeout: timeout, Stdout: &printed, Log: f.Log}).Run(ctx); err != nil {
		return log, fmt.Errorf("llama.cpp stopped on %s: %w", f.Paths[0], err)
	}
	return log, json.Unmarshal(printed.Bytes(), reply)
}
