package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/tools/internal/gguffile"
	"github.com/torchparity/torchparity/tools/internal/ggufrun"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
)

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
