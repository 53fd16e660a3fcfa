package goblock_test

import (
	"math"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/testenv"
)

// runPyTorch runs a script under the Python that has PyTorch.
func runPyTorch(t *testing.T, script string, args ...string) {
	t.Helper()
	log, err := exec.CommandContext(t.Context(), testenv.Python(t), append([]string{"-c", script}, args...)...).CombinedOutput()
	require.NoError(t, err, "%s", log)
}

const loadAndAnswer = `
import sys, torch
from safetensors.torch import load_file, save_file

weights, inputs, answer = sys.argv[1:]
model = torch.nn.Transformer(12, 3, 2, 1, 20, batch_first=True, dtype=torch.float64).eval()
model.load_state_dict(load_file(weights), strict=True)
save_file({"output": model(**load_file(inputs)).detach().contiguous()}, answer)
`

func TestPyTorchLoadsTrainedWeightsAndAnswersTheSame(t *testing.T) {
	model, err := goblock.New[float64](goblock.Config{
		Kind: goblock.Transformer, DModel: 12, Heads: 3, FeedForward: 20, BatchFirst: true,
		Layers: 2, DecoderLayers: 1, FinalNorm: true,
	}, 1)
	require.NoError(t, err)
	wave := func(shape ...int) tensor.Tensor[float64] {
		x := tensor.New[float64](shape...)
		for i := range x.Data {
			x.Data[i] = math.Sin(float64(i * len(x.Data)))
		}
		return x
	}
	in := goblock.Input[float64]{Src: wave(2, 7, 12), Tgt: wave(2, 5, 12)}
	untrained, err := model.Forward(in)
	require.NoError(t, err)

	pass, err := op.NewPass[float64](op.Options{})
	require.NoError(t, err)
	pass.Record = true
	adam := goblock.NewAdam(model.Weights(), 0.01)
	for range 10 {
		out, err := model.Apply(pass, in)
		require.NoError(t, err)
		pass.Backward(out, in.Tgt.Data)
		require.NoError(t, adam.Step(pass))
	}
	trained, err := model.Forward(in)
	require.NoError(t, err)
	require.Greater(t, math.Abs(trained.Data[1]-untrained.Data[1]), 0.01)

	dir := t.TempDir()
	weights, inputs, answer := filepath.Join(dir, "weights"), filepath.Join(dir, "inputs"), filepath.Join(dir, "answer")
	require.NoError(t, model.Weights().Save(weights))
	require.NoError(t, tensorfile.Save(inputs, tensorfile.Tensors{"src": tensorfile.From(in.Src), "tgt": tensorfile.From(in.Tgt)}))
	runPyTorch(t, loadAndAnswer, weights, inputs, answer)

	file, err := tensorfile.Open(answer)
	require.NoError(t, err)
	defer file.Close()
	want, err := tensorfile.Values[float64](file.Tensors["output"])
	require.NoError(t, err)
	assert.InDeltaSlice(t, want.Data, trained.Data, 1e-13)
}
