package main

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/tools/internal/pyclass"
)

func newShrinkCommand(out *output) *cobra.Command {
	var python string
	cmd := &cobra.Command{
		Use:   "shrink hf:NAME DIR",
		Short: "Write a miniature of a Hugging Face model",
		Long: "Writes a Hugging Face folder with the model's structure, random weights and its tokenizer, to try a converter on.\n" +
			"No weights are downloaded. DIR must be new or empty.",
		Example: "  torchparity shrink hf:Qwen/Qwen3-32B small",
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			name, isModel := strings.CutPrefix(args[0], "hf:")
			if !isModel || name == "" {
				return fmt.Errorf("%q is not hf:NAME or hf:FOLDER", args[0])
			}
			dir, err := filepath.Abs(args[1])
			if err != nil {
				return err
			}
			if held, err := os.ReadDir(dir); len(held) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%s is not a new or an empty folder", args[1])
			}
			interpreter, err := out.interpreter(cmd.Context(), python, "numpy", "transformers")
			if err != nil {
				return err
			}
			spinner := out.progress("", -1)
			session := pyclass.Start(cmd.Context(), interpreter, 0, nil, spinner.Say)
			defer session.Close()
			made, err := session.Shrink(name, dir)
			if spinner.Close(); err != nil {
				return err
			}
			var changes strings.Builder
			for _, field := range slices.Sorted(maps.Keys(made.Changed)) {
				fmt.Fprintf(&changes, "  %s: %d, from %d\n", field, made.Changed[field][1], made.Changed[field][0])
			}
			return out.sayf(made, "Wrote a %s of %.1fM parameters to %s.\n%s", made.Class, float64(made.Parameters)/1e6, args[1], &changes)
		},
	}
	cmd.Flags().StringVar(&python, "python", "", "use the interpreter at `PATH` (default: one that has transformers, installed if need be)")
	return cmd
}
