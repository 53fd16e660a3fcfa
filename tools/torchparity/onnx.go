package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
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
