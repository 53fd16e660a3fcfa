package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/gguffile"
	"github.com/torchparity/torchparity/tools/internal/ggufrun"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
	"github.com/torchparity/torchparity/tools/internal/onnxrun"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
)

func isONNX(cmd *cobra.Command, args []string) bool {
	return cmd.ArgsLenAtDash() < 0 && len(args) == 1 && strings.EqualFold(filepath.Ext(args[0]), ".onnx")
}

// openONNX reads the file under review, and holds the review to its precision.
func (r *review) openONNX(ctx context.Context, path string, options *conformance.ReviewOptions) (err error) {
	if r.against.reference == "" && r.fixtures == "" {
		return fmt.Errorf("an ONNX file is compared with the model that it was exported from, as in: torchparity review %s --against hf:NAME", path)
	}
	r.onnx = &onnxrun.File{Timeout: r.timeout, Log: r.log()}
	if r.onnx.Model, err = onnxfile.Open(path); err != nil {
		return err
	}
	if options.OwnWeights = true; !options.Settings.Has("dtype") {
		options.Settings = options.Settings.With("dtype", r.onnx.DType())
	}
	if r.onnxPython != "" {
		r.onnx.Python, err = pyenv.Locate(r.onnxPython)
		return err
	}
	environment, err := r.out.cache().Ensure(ctx, onnxrun.Environment)
	r.onnx.Python = environment.Python
	return err
}

func isGGUF(cmd *cobra.Command, args []string) bool {
	return cmd.ArgsLenAtDash() < 0 && len(args) == 1 && gguffile.Is(args[0])
}

// openGGUF reads the file under review, and has llama.cpp load it before any work is spent on the reference.
func (r *review) openGGUF(ctx context.Context, path string, options *conformance.ReviewOptions) (err error) {
	if !strings.HasPrefix(r.against.reference, "hf:") {
		return fmt.Errorf("a GGUF file is compared with the model that it was converted from, as in: torchparity review %s --against hf:NAME", path)
	}
	for _, key := range options.Settings.Keys() {
		if key != "seq" {
			return fmt.Errorf("--set %s: a GGUF file runs with llama.cpp's own settings, and only seq can be set", key)
		}
	}
	r.gguf, options.OwnWeights = &ggufrun.File{Timeout: r.timeout, Log: r.log()}, true
	if r.gguf.File, err = gguffile.Open(path); err != nil {
		return err
	}
	if r.ggufPython != "" {
		if r.gguf.Python, err = pyenv.Locate(r.ggufPython); err != nil {
			return err
		} else if !pyenv.Has(ctx, r.gguf.Python, "llama_cpp") {
			return fmt.Errorf("--gguf-python: %s does not have llama-cpp-python", r.gguf.Python)
		}
	}
	if r.gguf.Reader = r.gguf.Python; r.ggufPython == "" || !pyenv.Has(ctx, r.gguf.Python, "gguf") {
		environment, err := r.out.cache().Ensure(ctx, ggufrun.Environment)
		if err != nil {
			return err
		}
		r.gguf.Python, r.gguf.Reader = cmp.Or(r.gguf.Python, environment.Python), environment.Python
	}
	return r.gguf.Load(ctx)
}

// isTrace reports whether the subject is a file, and neither a class's nor an ONNX file.
func isTrace(cmd *cobra.Command, args []string) bool {
	if cmd.ArgsLenAtDash() >= 0 || len(args) != 1 || isONNX(cmd, args) || strings.HasSuffix(args[0], ".py") {
		return false
	}
	info, err := os.Stat(args[0])
	return err == nil && info.Mode().IsRegular()
}

// openTrace reads what a port wrote. Its inputs become the review's only case.
func (r *review) openTrace(path string, options *conformance.ReviewOptions) (err error) {
	if r.against.reference == "" || r.against.inputs != "" || len(options.Settings.Keys()) > 0 {
		return fmt.Errorf("a trace holds its own inputs, and takes only a reference, as in: torchparity review %s --against hf:NAME", path)
	}
	r.against.inputs, options.OwnWeights = path, true
	r.trace, err = tensorfile.Open(path)
	return err
}
