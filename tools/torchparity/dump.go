package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/internal/recipe"
	"github.com/torchparity/torchparity/tools/internal/scratch"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// dumpRequest holds dump's flags.
type dumpRequest struct {
	out, python, checkpoint, hf, set, pattern string
	seed                                      int64
	against                                   againstFlags
}

// dumped is what dump made.
type dumped struct {
	Out         string             `json:"out"`
	Cases       int                `json:"cases"`
	Skipped     []suite.Unrecorded `json:"skipped"`
	Notes       []string           `json:"notes"`
	Environment suite.Environment  `json:"environment"`
}

func newDumpCommand(out *output) *cobra.Command {
	var request dumpRequest
	cmd := &cobra.Command{
		Use:   "dump --out DIR",
		Short: "Record fixtures from real PyTorch",
		Long: "Records the built-in cases, the torch.nn Transformer layers in a checkpoint, a Hugging Face model, or any reference.\n" +
			"DIR must be new, empty or an earlier dump. Nothing in a checkpoint or a model is executed; a class's file is.",
		Example: "  torchparity dump --out fresh --seed 7\n" +
			"  torchparity dump --out mine --checkpoint model.pt --set nhead=8,norm_first=true\n" +
			"  torchparity dump --out gpt2 --hf openai-community/gpt2\n" +
			"  torchparity dump --out whisper --against hf:openai/whisper-tiny",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := request.run(cmd.Context(), out); err != nil {
				return err
			}
			manifest, err := suite.ReadManifest(os.DirFS(request.out))
			if err != nil {
				return fmt.Errorf("%s: %w", request.out, err)
			}
			result := dumped{request.out, len(manifest.Cases), manifest.Skipped, manifest.Notes, manifest.Environment}
			return out.show(result, result.print)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&request.out, "out", "", "write the fixtures to `DIR`")
	flags.Int64Var(&request.seed, "seed", 0, "seed every weight, input and dropout mask with `N`")
	flags.StringVar(&request.python, "python", "", "use the interpreter at `PATH` (default: one that has PyTorch, installed if need be)")
	flags.StringVar(&request.pattern, "case", "", "record only the built-in cases whose name or group matches `GLOB`")
	flags.StringVar(&request.checkpoint, "checkpoint", "", "record the torch.nn Transformer weights in `FILE`")
	flags.StringVar(&request.hf, "hf", "", "record a Hugging Face `MODEL`: a hub name or a folder")
	settingsFlag(cmd, &request.set, "`key=value,...` for what weights cannot tell: nhead, activation, norm_first, layer_norm_eps, batch_first; also batch, seq")
	_ = cmd.MarkFlagRequired("out")
	request.against.add(cmd)
	cmd.MarkFlagsMutuallyExclusive("case", "checkpoint", "hf", "against")
	return cmd
}

func (r dumpRequest) run(ctx context.Context, out *output) error {
	reference, err := r.against.parse()
	switch {
	case err != nil:
		return err
	case r.out == "":
		return errors.New("--out needs a folder")
	case r.against.reference != "":
		return r.recordReference(ctx, out, reference)
	case r.set != "" && r.checkpoint == "" && r.hf == "":
		return errors.New("--set needs --checkpoint, --hf or --against")
	}
	settings, err := r.settings()
	if err = cmp.Or(err, r.checkInputsSurvive()); err != nil {
		return err
	}
	if r.checkpoint != "" {
		dir, remove, err := scratch.New()
		if err != nil {
			return err
		}
		defer remove()
		if r.checkpoint, err = asSafetensors(ctx, r.checkpoint, dir); err != nil {
			return err
		}
	}
	var packages []string
	if r.hf != "" {
		packages = append(packages, "transformers>=5")
	}
	python, err := out.cache().Resolve(ctx, r.python, packages...)
	if err != nil {
		return err
	}
	args, remove, err := subprocess.Python(python, "dump.py")
	if err != nil {
		return err
	}
	defer remove()
	args = append(args, "--out="+r.out, fmt.Sprint("--seed=", r.seed))
	for flag, value := range map[string]string{"case": r.pattern, "checkpoint": r.checkpoint, "hf": r.hf} {
		if value != "" {
			args = append(args, "--"+flag+"="+value)
		}
	}

	spinner := out.progress("recording", -1)
	defer spinner.Close()
	recipes, err := r.recipes(ctx, args)
	if err != nil {
		return err
	}
	given, err := json.Marshal(map[string]any{"settings": settings.Values(), "recipes": recipes})
	path := filepath.Join(filepath.Dir(args[1]), "given.json") // beside dump.py, and removed with it
	if err = cmp.Or(err, os.WriteFile(path, given, 0o600)); err != nil {
		return err
	}
	return runDump(ctx, append(args, "--given="+path), nil)
}

func (r dumpRequest) recordReference(ctx context.Context, out *output, reference pyclass.Reference) (err error) {
	reference.Seed = r.seed
	request := recordRequest{reference: reference, out: r.out}
	if request.settings, err = suite.ParseSettings(r.set); err != nil {
		return err
	}
	if request.python, err = out.interpreter(ctx, r.python, r.against.needs()...); err != nil {
		return err
	}
	spinner := out.progress("recording", -1)
	defer spinner.Close()
	made, err := r.against.record(ctx, request)
	if err == nil {
		made.close()
	}
	return err
}

func (r dumpRequest) settings() (suite.Settings, error) {
	allowed := []string{"batch", "seq"}
	if r.checkpoint != "" {
		allowed = append(allowed, "nhead", "d_model", "dim_feedforward", "num_layers", "bias", "activation", "layer_norm_eps", "norm_first", "batch_first")
	}
	settings, err := suite.ParseSettings(r.set)
	for _, key := range settings.Keys() {
		if !slices.Contains(allowed, key) {
			return settings, fmt.Errorf("--set: %q is not one of %s; the model tells the rest", key, strings.Join(allowed, ", "))
		}
	}
	return settings, err
}

// recipes describes the Hugging Face models to record. Only Python can fetch a config.json from the hub.
func (r dumpRequest) recipes(ctx context.Context, args []string) ([]*recipe.Recipe, error) {
	if r.hf == "" {
		return recipe.Tiny()
	}
	var config bytes.Buffer
	if err := runDump(ctx, append(args, "--print-config"), &config); err != nil {
		return nil, err
	}
	one, err := recipe.Of(config.Bytes())
	return []*recipe.Recipe{one}, err
}

func runDump(ctx context.Context, args []string, stdout io.Writer) error {
	log, err := subprocess.Process{Args: args, Stdout: stdout}.Run(ctx)
	if _, refusal, refused := strings.Cut("\n"+log, "\ndump: error: "); err != nil && refused {
		return errors.New(strings.TrimSpace(refusal))
	} else if err != nil {
		return fmt.Errorf("dump.py: %w", err)
	}
	return nil
}

// checkInputsSurvive refuses to record weights that belong to the earlier dump which this one replaces.
func (r dumpRequest) checkInputsSurvive() error {
	earlier, err := suite.ReadManifest(os.DirFS(r.out))
	if err != nil || r.checkpoint+r.hf == "" {
		return nil
	}
	weights, err := tensorfile.Open(r.checkpoint + r.hf)
	if err != nil { // a hub name, or a fault that is reported where the weights are read
		return nil
	}
	defer weights.Close()
	for name := range earlier.Files {
		if err := checkNotAnInput(filepath.Join(r.out, name), weights.Paths...); err != nil {
			return fmt.Errorf("--out would replace %s, and %w", name, err)
		}
	}
	return nil
}

// asSafetensors returns a safetensors file with the checkpoint's tensors, so that Python unpickles nothing.
func asSafetensors(ctx context.Context, path, dir string) (string, error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	if file.Format == tensorfile.Safetensors && len(file.Shards) == 0 {
		return path, nil
	}
	maps.DeleteFunc(file.Tensors, func(_ string, t *tensorfile.Tensor) bool { return !t.DType.IsFloat() || t.Incidental() })
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	copied := filepath.Join(dir, filepath.Base(absolute)) // the manifest takes its name from this
	if err := tensorfile.SaveContext(ctx, copied, file.Tensors, tensorfile.SaveOptions{}); err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return copied, nil
}

func (d dumped) print(w io.Writer) {
	for _, note := range slices.Concat(d.Notes, unrecordedNotes(d.Skipped)) {
		fmt.Fprintln(w, note)
	}
	fmt.Fprintf(w, "Recorded %s to %s, from %s.\n", counted(d.Cases, "case"), d.Out, d.Environment)
}

// unrecordedNotes sums up, by reason, the cases that a dump had to skip.
func unrecordedNotes(skipped []suite.Unrecorded) []string {
	counts := map[string]int{}
	for _, c := range skipped {
		counts[c.Reason]++
	}
	var notes []string
	for _, c := range skipped {
		if count := counts[c.Reason]; count > 0 {
			notes = append(notes, fmt.Sprintf("%s could not be recorded, such as %s: %s", counted(count, "case"), c.Name, c.Reason))
			delete(counts, c.Reason)
		}
	}
	return notes
}
