package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
