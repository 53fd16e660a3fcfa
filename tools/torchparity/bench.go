package main

import (
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/tools/internal/bench"
	"github.com/torchparity/torchparity/tools/internal/peer"
)

type benchFlags struct {
	bench.Options
	set                    string
	awkward                uint64
	padded, peers, compile bool
}

func newBenchCommand(out *output) *cobra.Command {
	var f benchFlags
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Time goblock, alone or beside PyTorch, ONNX Runtime and OpenVINO",
		Long: `Times a float32 pre-norm GELU encoder layer on random weights, at eight shapes. --set changes the layer.
If it gives any of batch, seq, d_model, nhead and dim_feedforward, only that shape is timed, and the
others default to 1, 128, 512, 8 and 2048. gradients=true times forward and backward together.
With layer=gpt, generate=N times a prompt of seq tokens and N greedy tokens through the cache.

Before anything is timed, goblock's answer is compared with that of its portable kernels in float64,
and each peer's with goblock's. The exit status is 1 if one differs.`,
		Example: `  torchparity bench --peers
  torchparity bench --peers --set layer=decoder,causal=true
  torchparity bench --set batch=4,seq=256,gradients=true
  torchparity bench --set layer=gpt,d_model=768,nhead=12,dim_feedforward=3072,num_layers=12,seq=16,generate=64`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd, out) },
	}
	flags := cmd.Flags()
	settingsFlag(cmd, &f.set, "`key=value,...` of config.json, and batch and seq")
	flags.BoolVar(&f.peers, "peers", false, "time PyTorch, ONNX Runtime and OpenVINO too, which are installed if need be")
	flags.BoolVar(&f.compile, "compile", false, "as --peers, and time torch.compile too; it needs a C++ compiler and several minutes")
	flags.BoolVar(&f.padded, "padded", false, "mask the end of each example, a quarter of the batch in all")
	flags.Uint64Var(&f.awkward, "awkward", 0, "draw eight shapes of odd sizes from this `seed`")
	flags.StringVar(&f.Kernels, "kernels", "", "`set` of kernels: "+strings.Join(op.Kernels(), ", ")+"; avx2 holds PyTorch and OpenVINO to AVX2 too")
	flags.IntVar(&f.Threads, "threads", 0, "threads of each engine (default: all cores)")
	flags.IntVar(&f.Rounds, "rounds", 5, "turns of each engine at each shape")
	flags.DurationVar(&f.Turn, "turn", 100*time.Millisecond, "length of a turn, which is at least one call")
	flags.StringVar(&f.Python, "python", "", "`path` of a Python that has PyTorch")
	flags.StringVar(&f.ONNXPython, "onnx-python", "", "`path` of a Python that has onnxruntime, openvino and safetensors")
	return cmd
}

func (f *benchFlags) run(cmd *cobra.Command, out *output) error {
	if f.Rounds < 1 || f.Threads < 0 {
		return errors.New("--rounds and --threads must be at least 1")
	}
	settings, err := suite.ParseSettings(f.set)
	if err != nil {
		return err
	}
	if settings.Apply(suite.Default()).IsHalf() {
		return errors.New("--set: bench computes in float32 or float64")
	}
	shapes := bench.Standard()
	if cmd.Flags().Changed("awkward") {
		if shapes = bench.Awkward(f.awkward); bench.HasSizes(settings) {
			return errors.New("--awkward draws the sizes, so --set cannot give any")
		}
	}
	jobs, err := bench.Plan(settings, shapes, f.padded)
	if err != nil {
		return err
	}
	if f.peers || f.compile {
		f.Peers = []string{peer.PyTorch, peer.ONNXRuntime, peer.OpenVINO}
	}
	if f.compile {
		f.Peers = append(f.Peers, peer.Compiled)
	}

	bar := out.progress("timing", int64(len(jobs)*f.Rounds))
	f.Cache, f.Progress = out.cache(), bar.Add
	report, err := bench.Run(cmd.Context(), jobs, f.Options)
	bar.Close()
	if mismatch, differs := errors.AsType[*bench.Mismatch](err); differs {
		return errors.Join(errDiffers, out.sayf(map[string]string{"verdict": "fail", "error": mismatch.Error()}, "Not timed: %v\n", mismatch))
	}
	if err != nil {
		return err
	}
	return out.show(report, report.Print)
}
