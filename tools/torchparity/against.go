package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// againstFlags name a reference module.
type againstFlags struct {
	reference, new, call, inputs string
	fields                       []string
}

func (f *againstFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.reference, "against", "", "take `REF` as the reference: FILE.py:Class, FILE.py:function, package.module:Class, or hf:NAME for a Hugging Face model")
	flags.StringVar(&f.new, "against-new", "", "the `EXPR` that builds the reference class")
	flags.StringVar(&f.call, "against-call", "", "the `EXPR` that calls the reference class")
	flags.StringArrayVar(&f.fields, "against-set", nil, "change one field of the reference's config, or one argument of its constructor: `FIELD=VALUE`")
	flags.StringVar(&f.inputs, "inputs", "", "also send the tensors in `FILE`, under the names of the reference's arguments")
}

// parse returns the reference, which is the zero one if no flag names any.
func (f *againstFlags) parse() (reference pyclass.Reference, err error) {
	if f.reference == "" {
		if f.new+f.call+f.inputs != "" || f.fields != nil {
			err = errors.New("--against-new, --against-call, --against-set and --inputs need --against")
		}
		return reference, err
	}
	if reference, err = pyclass.ParseReference(f.reference); err != nil {
		return reference, fmt.Errorf("--against: %w", err)
	}
	reference.Fields = map[string]string{}
	for _, text := range f.fields {
		field, value, isPair := strings.Cut(text, "=")
		if reference.Fields[field] = value; !isPair || f.new != "" {
			return reference, fmt.Errorf("--against-set %s: it takes FIELD=VALUE, and does not go with --against-new", text)
		}
	}
	if reference.New, reference.Call = f.new, f.call; reference.Hub != "" && f.new+f.call != "" {
		err = errors.New("--against-new and --against-call are for a class, and hf: builds and calls the model itself")
	}
	return reference, err
}

// needs returns the packages that the reference's interpreter must have, beside PyTorch.
func (f *againstFlags) needs() []string {
	if regexp.MustCompile(`^(hf:|transformers[.:])`).MatchString(f.reference) {
		return []string{"numpy", "transformers"}
	}
	return []string{"numpy"}
}

// recording is a reference module that has been recorded, and can still be run.
type recording struct {
	*pyclass.Comparison
	dir   string
	close func()
}

// recordRequest says how a reference is recorded. An empty out is a temporary folder.
type recordRequest struct {
	reference pyclass.Reference
	candidate *pyclass.Class
	weights   tensorfile.Tensors // the candidate's own, for a class that loads none
	settings  suite.Settings
	python    string
	out       string
	timeout   time.Duration
	log       io.Writer
	say       func(doing string)
}

func (f *againstFlags) record(ctx context.Context, r recordRequest) (*recording, error) {
	if key := slices.IndexFunc(r.settings.Keys(), func(key string) bool {
		return r.reference.Hub != "" && !slices.Contains([]string{"batch", "seq", "dtype", "causal", "gradients", "training"}, key)
	}); key >= 0 {
		return nil, fmt.Errorf("--set: a model's own config gives %s; only batch, seq, dtype, causal, gradients and training can be set", r.settings.Keys()[key])
	}
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	if r.reference.Inputs, err = f.copyInputs(ctx, dir); err != nil {
		remove()
		return nil, fmt.Errorf("--inputs: %w", err)
	}
	if len(r.weights) > 0 {
		r.reference.Weights = filepath.Join(dir, "weights.safetensors")
		if err := tensorfile.SaveContext(ctx, r.reference.Weights, r.weights, tensorfile.SaveOptions{}); err != nil {
			remove()
			return nil, err
		}
	}
	python := pyclass.Start(ctx, r.python, r.timeout, r.log, r.say)
	made := &recording{dir: r.out, close: func() { python.Close(); remove() }}
	if r.reference.IsKept = made.dir != ""; !r.reference.IsKept {
		made.dir = filepath.Join(dir, "cases")
	}
	if made.Comparison, err = python.Compare(r.reference, r.candidate, r.settings, made.dir); err != nil {
		made.close()
		return nil, err
	}
	return made, nil
}

// copyInputs writes the user's inputs as safetensors, so that Python unpickles nothing.
func (f *againstFlags) copyInputs(ctx context.Context, dir string) (string, error) {
	if f.inputs == "" {
		return "", nil
	}
	file, err := tensorfile.Open(f.inputs)
	if err != nil {
		return "", err
	}
	defer file.Close()
	if len(file.Tensors) == 0 {
		return "", fmt.Errorf("%s holds no tensor", f.inputs)
	}
	path := filepath.Join(dir, "inputs.safetensors")
	return path, tensorfile.SaveContext(ctx, path, file.Tensors, tensorfile.SaveOptions{})
}
