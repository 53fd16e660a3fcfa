package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"al.essio.dev/pkg/shellescape"
	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/builtin"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

// runSelection holds run's flags.
type runSelection struct{ folder, pattern, shard string }

func newRunCommand(out *output) *cobra.Command {
	var selection runSelection
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Check goblock against PyTorch's fixtures",
		Long: "Runs goblock on every case, and compares its output and each recorded stage with PyTorch's.\n" +
			"The fixtures are built in, so it needs no Python.",
		Example: "  torchparity run\n  torchparity run --case 'decoder-pre-*'\n  torchparity run --fixtures gpt2 --shard 1/4",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			loaded, err := selection.load(cmd)
			if err != nil {
				return err
			}
			defer loaded.Close()
			spinner := out.progress("checking", -1)
			r, err := conformance.CheckStages(cmd.Context(), builtin.New(), loaded.Cases)
			spinner.Close()
			if err != nil {
				return err
			}
			r.Subject, r.Reference = "goblock", loaded.Manifest.Environment.String()
			r.Environment = loaded.Manifest.Environment
			r.Notes = slices.Concat(loaded.Manifest.Notes, unrecordedNotes(loaded.Manifest.Skipped))
			for i, c := range loaded.Cases {
				if r.Cases[i].Status == conformance.Failed {
					r.Cases[i].Rerun = selection.rerun(c)
				}
			}
			return out.report(cmd, r)
		},
	}
	cmd.Flags().StringVar(&selection.folder, "fixtures", "", "use the fixtures that dump wrote to `DIR` (default: the built-in ones)")
	cmd.Flags().StringVar(&selection.pattern, "case", "*", "run only the cases whose name, name-dtype or group matches `GLOB`")
	cmd.Flags().StringVar(&selection.shard, "shard", "1/1", "run only part `I/N` of the cases, with I from 1 to N")
	out.reportFlags(cmd)
	return cmd
}

// load returns the chosen cases. Those whose files have changed are among them, and will fail.
func (s runSelection) load(cmd *cobra.Command) (*suite.Suite, error) {
	glob, err := suite.Glob(s.pattern)
	if err != nil {
		return nil, fmt.Errorf("--case %w", err)
	}
	shard, err := suite.Shard(s.shard)
	if err != nil {
		return nil, fmt.Errorf("--shard %w", err)
	}
	name, fsys := "the built-in fixtures", fs.FS(fixtures.FS)
	if cmd.Flags().Changed("fixtures") {
		if s.folder == "" { // an unset shell variable must not quietly check something else
			return nil, errors.New("--fixtures needs a folder")
		}
		name, fsys = s.folder, os.DirFS(s.folder)
	}
	loaded, err := suite.Load(fsys, glob, shard)
	if err != nil && !errors.Is(err, suite.ErrChanged) {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if len(loaded.Cases) == 0 {
		return nil, fmt.Errorf("no case in %s matches --case %q in shard %s", name, s.pattern, s.shard)
	}
	return loaded, nil
}

func (s runSelection) rerun(c *suite.Case) string {
	args := []string{"torchparity", "run"}
	if s.folder != "" {
		args = append(args, "--fixtures", s.folder)
	}
	return shellescape.QuoteCommand(append(args, "--case", c.ID()))
}
