package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2/maybe"
	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/tools/internal/lab"
)

func newLabCommand(out *output) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "lab shapes|gradients|prepost",
		Short:   "Run an experiment on the block",
		Example: "  torchparity lab shapes\n  torchparity lab gradients --plot gradients.svg",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("name an experiment: shapes, gradients or prepost")
		},
	}
	cmd.AddCommand(newShapesCommand(out), newGradientsCommand(out), newPrePostCommand(out))
	return cmd
}

func newShapesCommand(out *output) *cobra.Command {
	var set string
	cmd := &cobra.Command{
		Use:     "shapes",
		Short:   "Print the shape of every stage of a block",
		Long:    "Starts from nn.TransformerEncoderLayer(512, 8), batch first, on 2 sequences of 10 tokens.",
		Example: "  torchparity lab shapes --set layer=decoder,d_model=64,nhead=4,batch=8,seq=12,memory_seq=20",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			shapes, err := lab.NewShapes(set)
			if err != nil {
				return err
			}
			return out.show(shapes, shapes.Print)
		},
	}
	settingsFlag(cmd, &set, "`key=value,...` of config.json, and batch, seq and memory_seq")
	return cmd
}

const labKeys = "num_layers, seeds, d_model, nhead, dim_feedforward, activation, batch, seq"

func newGradientsCommand(out *output) *cobra.Command {
	var set, plot string
	cmd := &cobra.Command{
		Use:   "gradients",
		Short: "Show the gradient at each depth, with and without residuals and norms",
		Long: `Sends a gradient back through 32 pre-norm blocks with random weights: with residuals and LayerNorm,
with each alone, and with neither. It tries weights of standard deviation 0.1 and 0.25, with 25 seeds.`,
		Example: "  torchparity lab gradients --set num_layers=12,std=0.2 --plot gradients.svg",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			experiment, err := lab.NewGradients(set)
			if err != nil {
				return err
			}
			return runExperiment(cmd.Context(), out, plot, experiment.Work(), experiment.Run)
		},
	}
	settingsFlag(cmd, &set, "`key=value,...` of std, "+labKeys)
	cmd.Flags().StringVar(&plot, "plot", "", "draw the result to this .svg or .png `file`")
	return cmd
}

func newPrePostCommand(out *output) *cobra.Command {
	var set, plot, python string
	var peers bool
	cmd := &cobra.Command{
		Use:   "prepost",
		Short: "Train pre-norm and post-norm stacks, with and without warmup",
		Long: `Trains 24 encoder layers to sort 16 digits, for 300 steps of Adam at a rate of 0.003: pre-norm and
post-norm, each with no warmup and with 200 steps of it, and each with 3 seeds.`,
		Example: "  torchparity lab prepost --set num_layers=6,seeds=1 --plot prepost.svg\n  torchparity lab prepost --peers",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			experiment, err := lab.NewPrePost(set)
			if err != nil {
				return err
			}
			if peers {
				return racePyTorch(cmd.Context(), out, experiment, python)
			}
			return runExperiment(cmd.Context(), out, plot, experiment.Work(), experiment.Run)
		},
	}
	settingsFlag(cmd, &set, "`key=value,...` of lr, steps, warmup, vocab_size, "+labKeys)
	cmd.Flags().StringVar(&plot, "plot", "", "draw the result to this .svg or .png `file`")
	cmd.Flags().BoolVar(&peers, "peers", false, "instead, time one run beside its twin in PyTorch")
	cmd.Flags().StringVar(&python, "python", "", "`path` of a Python that has PyTorch")
	cmd.MarkFlagsMutuallyExclusive("plot", "peers")
	return cmd
}

type experimentResult interface {
	Print(io.Writer)
	Figure() lab.Figure
}

func runExperiment[R experimentResult](
	ctx context.Context, out *output, plot string, work int, run func(context.Context, func(int64)) (R, error),
) error {
	format := strings.ToLower(strings.TrimPrefix(filepath.Ext(plot), "."))
	if plot != "" { // a mistake in it should not cost minutes of training
		if !slices.Contains(lab.FigureFormats, format) {
			return fmt.Errorf("--plot: %s must end in .svg or .png", plot)
		}
		if _, err := os.Stat(filepath.Dir(plot)); err != nil {
			return fmt.Errorf("--plot: %w", err)
		}
	}
	bar := out.progress("running", int64(work))
	result, err := run(ctx, bar.Add)
	bar.Close()
	if err != nil {
		return err
	}
	if err := out.show(result, result.Print); err != nil || plot == "" {
		return err
	}
	picture, err := result.Figure().Draw(format)
	if err != nil {
		return err
	}
	return maybe.WriteFile(plot, picture, 0o644)
}

func racePyTorch(ctx context.Context, out *output, experiment lab.PrePost, python string) error {
	python, err := out.cache().Resolve(ctx, python)
	if err != nil {
		return err
	}
	bar := out.progress("training", int64(2*lab.RaceRounds*experiment.Steps))
	race, err := experiment.Race(ctx, python, bar.Add)
	bar.Close()
	if err != nil {
		return err
	}
	if err := out.show(race, race.Print); err != nil || race.Agree {
		return err
	}
	return errDiffers
}
