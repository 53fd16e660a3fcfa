package main

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/tools/internal/drift"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// bisectFlags are those that drift.Options does not take as they are.
type bisectFlags struct {
	cache           pyenv.Cache
	releases        drift.Range
	pythons         []string
	cases, fixtures string
	patterns        []string
	against         againstFlags
}

func newBisectCommand(out *output) *cobra.Command {
	options := drift.Options{Log: out.stderr}
	f := bisectFlags{cache: out.cache()}
	cmd := &cobra.Command{
		Use:   "bisect --good VERSION --bad VERSION",
		Short: "Find the PyTorch version that changed a result",
		Long: `Runs the same stored tensors under the two ends, and halves the releases between them until each change
lies between two neighbours. It installs the releases that it needs into the cache that "torchparity env" shows.

Exit status: 0 the ends agree, 1 a result changed, 2 could not run or could not tell.`,
		Example: `  torchparity bisect --good 2.0.0 --bad 2.14.1
  torchparity bisect --good 1.13.1 --bad 2.14.1 --path fused --case finite-mask
  torchparity bisect --good 2.1.2 --bad 2.14.1 --script my_model.py --bitwise
  torchparity bisect --good 2.4.1 --bad 2.14.1 --against model.py:Block
  torchparity bisect --python old/bin/python --python new/bin/python --cases my-cases
  torchparity bisect --versions 2.14.1 --path both`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			reference, err := f.against.parse()
			if err != nil {
				return err
			}
			if f.against.reference != "" {
				made, err := f.record(cmd.Context(), out, reference, &options)
				if err != nil {
					return err
				}
				defer made.close()
			}
			if options.Script == "" {
				var files io.Closer
				if options.Cases, files, err = f.readCases(); err != nil {
					return err
				}
				defer files.Close()
				if options.Cases, err = moduleCases(options, reference.Hub != ""); err != nil {
					return err
				}
			}
			f.releases.CUDA = options.Device == "cuda"
			if options.Versions, err = f.versions(cmd.Context()); err != nil {
				return err
			}
			if root, err := f.cache.Root(); err == nil && options.Reproducers == "" {
				options.Reproducers = filepath.Join(filepath.Dir(root), "reproducers")
			}
			report, err := drift.Bisect(cmd.Context(), options)
			if err != nil {
				return err
			}
			return out.report(cmd, report)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.releases.Good, "good", "", "the older `VERSION`")
	flags.StringVar(&f.releases.Bad, "bad", "", "the newer `VERSION`")
	flags.StringSliceVar(&f.releases.Only, "versions", nil, "choose from the releases `V,V,...` (default: all that the installer has)")
	flags.StringArrayVar(&f.pythons, "python", nil, "use the interpreter at `PATH` in place of a release; repeat it, oldest first")
	flags.StringVar(&f.cases, "cases", "", "run the case folders in `DIR` (default: the built-in cases)")
	flags.StringVar(&f.fixtures, "fixtures", "", "run the cases that dump wrote to `DIR`")
	flags.StringVar(&options.Script, "script", "", "run a Python `FILE` that saves tensors to the path in sys.argv[1]")
	flags.StringArrayVar(&f.patterns, "case", nil, "run only cases or groups that match a `GLOB`, or the \"ordinary\" ones; repeatable")
	flags.StringVar((*string)(&options.Path), "path", string(drift.Plain), "plain, fused, or both to compare the two inside one version")
	flags.StringVar(&options.Device, "device", "cpu", "cpu or cuda")
	flags.BoolVar(&options.Bitwise, "bitwise", false, "look for changes of rounding too")
	flags.BoolVar(&options.All, "all", false, "run every version, which also finds a change that was undone")
	flags.IntVar(&options.Trials, "trials", drift.DefaultTrials, "how often a new result is computed before it is believed")
	flags.DurationVar(&options.Timeout, "timeout", drift.DefaultTimeout, "how long one case, or the script, may take")
	flags.StringVar(&options.Reproducers, "reproducers", "", "write the scripts that reproduce each change to `DIR` (default: the cache)")
	installFlags(cmd, &f.cache.Installer, &f.releases.Packages)
	f.against.add(cmd)
	cmd.MarkFlagsMutuallyExclusive("cases", "fixtures", "script", "against")
	cmd.MarkFlagsMutuallyExclusive("case", "script")
	cmd.MarkFlagsMutuallyExclusive("python", "with")
	out.reportFlags(cmd)
	return cmd
}

// record stores a reference's cases once, so that every version is given the same numbers.
func (f *bisectFlags) record(ctx context.Context, out *output, reference pyclass.Reference, options *drift.Options) (made *recording, err error) {
	request := recordRequest{reference: reference, timeout: options.Timeout}
	if len(f.pythons) > 0 {
		request.python = f.pythons[len(f.pythons)-1]
	} else if slices.Contains(f.against.needs(), "transformers") && !slices.ContainsFunc(f.releases.Packages, func(name string) bool { return strings.HasPrefix(name, "transformers") }) {
		f.releases.Packages = append(f.releases.Packages, "transformers")
	}
	if request.python, err = out.interpreter(ctx, request.python, f.against.needs()...); err != nil {
		return nil, err
	}
	if made, err = f.against.record(ctx, request); err != nil {
		return nil, err
	}
	f.fixtures = made.dir
	if options.Module, err = made.Recipe(); err != nil {
		made.close()
	}
	return made, err
}

// moduleCases keeps, of a reference module's cases, those that are quick to run many times. A checkpoint has its own weights.
func moduleCases(options drift.Options, isCheckpoint bool) ([]*suite.Case, error) {
	if options.Cases[0].Config.Layer != suite.Reference {
		return options.Cases, nil
	} else if options.Module == "" {
		return nil, errors.New("these cases were recorded from a reference module, which only --against can run")
	}
	var kept []*suite.Case
	for _, c := range options.Cases {
		isSmall := strings.HasPrefix(c.WeightsPrefix, "usual") && c.Module.Length <= 300 && c.Config.Chunks == nil && c.Module.Repeats == ""
		if c.Group = c.Name; isSmall && c.Config.DType == suite.Float32 {
			if kept = append(kept, c); isCheckpoint {
				c.Weights = nil
			}
		}
	}
	return kept, nil
}

func (f *bisectFlags) versions(ctx context.Context) ([]drift.Version, error) {
	if len(f.pythons) == 0 {
		return drift.Releases(ctx, f.cache, f.releases)
	}
	if len(f.releases.Only) > 0 {
		return nil, errors.New("--python stands in for the versions, so leave out --versions")
	}
	return drift.Interpreters(ctx, f.pythons, f.releases.Good, f.releases.Bad)
}

// readCases returns the cases, and the files that their tensors are read from.
func (f *bisectFlags) readCases() (cases []*suite.Case, files io.Closer, err error) {
	switch {
	case f.cases != "":
		var folders *subprocess.Folders
		if folders, err = subprocess.ReadCases(f.cases); err != nil {
			return nil, nil, err
		}
		files = folders
		cases, err = drift.Select(folders.Cases, f.patterns...)
	default:
		source, choose := fs.FS(fixtures.FS), drift.BuiltinCases
		if f.fixtures != "" {
			source, choose = os.DirFS(f.fixtures), drift.Select
		}
		var recorded *suite.Suite
		if recorded, err = suite.Load(source); err != nil {
			return nil, nil, err
		}
		files = recorded
		cases, err = choose(recorded.Cases, f.patterns...)
	}
	if err != nil {
		return nil, nil, errors.Join(err, files.Close())
	}
	return cases, files, nil
}
