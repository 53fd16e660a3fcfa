package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/gguffile"
	"github.com/torchparity/torchparity/tools/internal/ggufrun"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
	"github.com/torchparity/torchparity/tools/internal/onnxrun"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// review holds the flags of the review command.
type review struct {
	out     *output
	spinner *progress

	set, fixtures, glob string
	allow               []string
	export, answers     string
	timeout             time.Duration
	verbose, ownWeights bool

	against againstFlags

	onnx       *onnxrun.File
	onnxPython string
	gguf       *ggufrun.File
	ggufPython string
	trace      *tensorfile.File

	python string
	class  pyclass.Class // as far as flags give it
}

func newReviewCommand(out *output) *cobra.Command {
	r := &review{out: out, spinner: &progress{}}
	cmd := &cobra.Command{
		Use:   "review [flags] (FILE.py:Class | package.module:Class | FILE.onnx | FILE.gguf | TRACE | -- COMMAND...)",
		Short: "Check your block against PyTorch, and name its faults",
		Long: `Check your block against PyTorch, say where it first differs, and name the causes.

FILE.py:Class reviews a PyTorch class with no adapter. It runs that file, so use it only on code that you trust.
-- COMMAND... reviews any program that answers a folder of cases; "torchparity init" writes one to start from.`,
		Example: `  torchparity review model.py:Block
  torchparity review model.py:Block --against transformers.models.qwen3.modeling_qwen3:Qwen3DecoderLayer
  torchparity review --against hf:openai/whisper-tiny -- ./port
  torchparity review model.onnx --against hf:sentence-transformers/all-MiniLM-L6-v2
  torchparity review model.gguf --against hf:HuggingFaceTB/SmolLM2-135M-Instruct
  torchparity review run.npz --against hf:openai-community/gpt2
  torchparity review -- go run ./adapter
  torchparity review --set d_model=768,nhead=12,dim_feedforward=3072 --allow gelu-tanh -- ./port
  torchparity review --export cases      # answer them elsewhere, and then:
  torchparity review --answers cases`,
		RunE: r.run,
	}
	flags := cmd.Flags()
	settingsFlag(cmd, &r.set, "send only cases with these settings, at any size: `key=value,...`")
	flags.StringVar(&r.fixtures, "fixtures", "", "take the cases from the fixture folder `DIR`")
	flags.BoolVar(&r.ownWeights, "own-weights", false, "the program loads the reference's weights by itself: send only inputs")
	flags.StringVar(&r.glob, "case", "", "send only the cases whose name or group matches `GLOB`")
	flags.StringSliceVar(&r.allow, "allow", nil, "accept these findings: `ID,...`")
	flags.StringVar(&r.export, "export", "", "write the cases into `DIR`, to be answered elsewhere")
	flags.StringVar(&r.answers, "answers", "", "judge the exported cases in `DIR`, once they are answered")
	flags.DurationVar(&r.timeout, "timeout", subprocess.DefaultTimeout, "how long the block may go without answering")
	flags.BoolVar(&r.verbose, "verbose", false, "show what the block prints, and the table of weights")
	flags.StringVar(&r.python, "python", "", "for a class or a reference: the `PATH` of the interpreter that has its packages")
	flags.StringVar(&r.class.New, "new", "", "for a class: the `EXPR` that builds it, from d_model, nhead and dim_feedforward")
	flags.StringVar(&r.class.Call, "call", "", "for a class: the `EXPR` that calls it, from block, x, memory and mask")
	flags.StringSliceVar(&r.class.Stubs, "stub", nil, "for a class: replace the import of `MODULE`, which it does not need")
	flags.StringVar(&r.onnxPython, "onnx-python", "", "for an ONNX file: the `PATH` of an interpreter that has onnxruntime and safetensors")
	flags.StringVar(&r.ggufPython, "gguf-python", "", "for a GGUF file: the `PATH` of an interpreter that has llama-cpp-python")
	r.against.add(cmd)
	cmd.MarkFlagsMutuallyExclusive("against", "fixtures")
	out.reportFlags(cmd)
	return cmd
}

func (r *review) run(cmd *cobra.Command, args []string) error {
	if err := r.checkUsage(cmd, args); err != nil {
		return err
	}
	settings, err := suite.ParseSettings(r.set)
	if err != nil {
		return err
	}
	if !r.verbose {
		r.spinner = r.out.progress("", -1)
	}
	defer r.spinner.Close()
	options := conformance.ReviewOptions{Settings: settings, Allow: r.allow, OwnWeights: r.ownWeights, Progress: r.spinner.Say, SetWith: "--set"}
	if r.glob != "" {
		if options.Only, err = suite.Glob(r.glob); err != nil {
			return fmt.Errorf("--case %w", err)
		}
	}
	reference, err := r.against.parse()
	switch {
	case err != nil:
	case isONNX(cmd, args):
		err = r.openONNX(cmd.Context(), args[0], &options)
	case isGGUF(cmd, args):
		err, reference.IsGGUF = r.openGGUF(cmd.Context(), args[0], &options), true
	case isTrace(cmd, args):
		err, reference.IsTrace = r.openTrace(args[0], &options), true
	}
	if err != nil {
		return err
	} else if r.against.reference != "" {
		return r.judgeAgainst(cmd, args, reference, options)
	}
	if r.fixtures != "" {
		recorded, err := suite.Load(os.DirFS(r.fixtures), func(c *suite.Case) bool { return options.Settings.Match(c.Config) })
		if recorded != nil {
			defer recorded.Close()
		}
		if err != nil {
			return fmt.Errorf("--fixtures %s: %w", r.fixtures, err)
		}
		if options.Cases, options.Against = recorded.Cases, conformance.AgainstOf(recorded.Manifest); len(options.Cases) == 0 {
			return fmt.Errorf("no case in %s has the settings %s", r.fixtures, options.Settings)
		}
		if options.Cases[0].Module != nil && isClass(cmd, args) {
			return fmt.Errorf("%s was recorded from %s, and a class is run beside its reference: give that with --against", r.fixtures, recorded.Manifest.Source)
		}
	}
	return r.dispatch(cmd, args, options)
}

func isClass(cmd *cobra.Command, args []string) bool {
	return cmd.ArgsLenAtDash() < 0 && len(args) == 1 && !isONNX(cmd, args) && !isGGUF(cmd, args) && !isTrace(cmd, args)
}

func (r *review) dispatch(cmd *cobra.Command, args []string, options conformance.ReviewOptions) error {
	switch {
	case r.export != "":
		return r.exportCases(cmd, options)
	case r.answers != "":
		return r.judgeAnswers(cmd, options)
	case r.onnx != nil && options.Cases[0].Config.Layer != suite.Reference:
		return errors.New("an ONNX file takes a model's own arguments, so its fixtures must be recorded with dump --against")
	case r.onnx != nil:
		return r.judge(cmd, args[0], r.onnx, options)
	case r.gguf != nil:
		return r.judge(cmd, args[0], r.gguf, options)
	case r.trace != nil:
		defer r.trace.Close()
		return r.judge(cmd, args[0], conformance.Trace(r.trace.Tensors), options)
	case isClass(cmd, args):
		return r.judgeClass(cmd, args[0], options)
	}
	return r.judge(cmd, strings.Join(args, " "), &subprocess.Command{Args: args, Timeout: r.timeout, Log: r.log()}, options)
}

func (r *review) checkUsage(cmd *cobra.Command, args []string) error {
	subjects := 0
	for _, given := range []bool{len(args) > 0, r.export != "", r.answers != ""} {
		if given {
			subjects++
		}
	}
	dash := cmd.ArgsLenAtDash()
	switch {
	case subjects != 1:
		return errors.New("review takes one of FILE.py:Class, -- COMMAND..., --export DIR and --answers DIR")
	case dash > 0 || dash < 0 && len(args) > 1:
		return fmt.Errorf("review takes one FILE.py:Class, or a command after --, as in: torchparity review -- %s", strings.Join(args, " "))
	case r.timeout <= 0:
		return errors.New("--timeout must be above 0")
	}
	for _, flag := range []string{"python", "new", "call", "stub"} {
		if cmd.Flags().Changed(flag) && !isClass(cmd, args) && (r.against.reference == "" || flag == "new" || flag == "call") {
			return fmt.Errorf("--%s is for the review of a class, FILE.py:Class", flag)
		}
	}
	return nil
}

func (r *review) log() io.Writer {
	if r.verbose {
		return r.out.stderr
	}
	return nil
}

func (r *review) judge(cmd *cobra.Command, subject string, block conformance.Implementation, options conformance.ReviewOptions) error {
	result, err := conformance.Review(cmd.Context(), block, options)
	if r.spinner.Close(); err != nil {
		return err
	}
	result.Subject = subject
	return r.out.report(cmd, result)
}

func (r *review) judgeAnswers(cmd *cobra.Command, options conformance.ReviewOptions) error {
	answered := subprocess.Answered{Dir: r.answers}
	exported, err := answered.Cases()
	if err != nil {
		return err
	}
	defer exported.Close()
	options.Exported = exported.Cases
	return r.judge(cmd, "the answers in "+r.answers, answered, options)
}

func (r *review) judgeClass(cmd *cobra.Command, subject string, options conformance.ReviewOptions) error {
	class, err := r.parseClass(subject)
	if err != nil {
		return err
	}
	interpreter, err := r.out.interpreter(cmd.Context(), r.python)
	if err != nil {
		return err
	}
	python := pyclass.Start(cmd.Context(), interpreter, r.timeout, r.log(), r.spinner.Say)
	defer python.Close()
	if options, err = python.Load(class, options); err != nil {
		return err
	}
	return r.judge(cmd, subject, python, options)
}

func (r *review) parseClass(subject string) (pyclass.Class, error) {
	class, err := pyclass.ParseClass(subject)
	class.New, class.Call, class.Stubs = r.class.New, r.class.Call, r.class.Stubs
	return class, err
}

func (r *review) judgeAgainst(cmd *cobra.Command, args []string, reference pyclass.Reference, options conformance.ReviewOptions) (err error) {
	reference.Stubs, reference.OwnWeights = r.class.Stubs, options.OwnWeights
	if options.OwnWeights && isClass(cmd, args) {
		return errors.New("--own-weights is for a program: a class is given the reference's weights")
	}
	if r.onnx != nil {
		reference.Fixed = r.onnx.Fixed()
	}
	request := recordRequest{reference: reference, settings: options.Settings, timeout: r.timeout, log: r.log(), say: r.spinner.Say}
	if r.onnx != nil && reference.Hub == "" {
		request.weights = r.onnx.Model.Weights()
	}
	if isClass(cmd, args) {
		class, err := r.parseClass(args[0])
		if request.candidate = &class; err != nil {
			return err
		}
	}
	if request.python, err = r.out.interpreter(cmd.Context(), r.python, r.against.needs()...); err != nil {
		return err
	}
	made, err := r.against.record(cmd.Context(), request)
	if err != nil {
		return err
	}
	defer made.close()
	if r.gguf != nil {
		r.gguf.Checkpoint = made.Checkpoint
	}
	recorded, err := suite.Load(os.DirFS(made.dir))
	if err != nil {
		return err
	}
	defer recorded.Close()
	options.Cases, options.Against = recorded.Cases, conformance.AgainstOf(recorded.Manifest)
	if options = made.Options(options); request.candidate != nil {
		return r.judge(cmd, args[0], made, options)
	}
	return r.dispatch(cmd, args, options)
}

// interpreter prefers any Python on the PATH that has PyTorch and these packages, since that one has a class's other imports too.
func (o *output) interpreter(ctx context.Context, python string, packages ...string) (string, error) {
	if python == "" && os.Getenv("TORCHPARITY_PYTHON") == "" {
		for _, name := range []string{"python", "python3"} {
			if path, err := pyenv.Locate(name); err == nil && pyenv.Has(ctx, path, append(packages, "torch")...) {
				return path, nil
			}
		}
	}
	return o.cache().Resolve(ctx, python, slices.DeleteFunc(packages, func(name string) bool { return name == "numpy" })...)
}

func (r *review) exportCases(cmd *cobra.Command, options conformance.ReviewOptions) error {
	cases, err := conformance.ReviewCases(options)
	if err != nil {
		return err
	}
	err = subprocess.Export(cmd.Context(), r.export, cases)
	if r.spinner.Close(); err != nil {
		return err
	}
	return r.out.sayf(map[string]any{"exported": len(cases), "folder": r.export},
		"Wrote %d cases to %s. Run your program with that folder as its last argument,\n"+
			"and then this command again with --answers in place of --export.\n", len(cases), r.export)
}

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
