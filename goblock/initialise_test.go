package goblock_test

import (
	"math"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// drawDefaults saves each parameter of 64 fresh modules, stacked.
const drawDefaults = `
import sys, torch
from torch import nn
from safetensors.torch import save_file

sizes = dict(d_model=24, nhead=3, dim_feedforward=96)
makers = {
    "encoder": lambda: nn.TransformerEncoderLayer(**sizes),
    "decoder": lambda: nn.TransformerDecoderLayer(**sizes),
    "transformer": lambda: nn.Transformer(**sizes, num_encoder_layers=1, num_decoder_layers=1),
    "gpt": lambda: nn.ModuleDict(dict(
        embed_tokens=nn.Embedding(50, 24), embed_positions=nn.Embedding(9, 24),
        layers=nn.ModuleList([nn.TransformerEncoderLayer(**sizes)]),
        norm=nn.LayerNorm(24), head=nn.Linear(24, 50, bias=False))),
}
torch.manual_seed(0)
drawn = {}
for kind, make in makers.items():
    states = [make().state_dict() for _ in range(64)]
    drawn.update({f"{kind}.{name}": torch.stack([s[name] for s in states]) for name in states[0]})
save_file(drawn, sys.argv[1])
`

func TestNewIsDistributedAsPyTorchInitialises(t *testing.T) {
	path := filepath.Join(t.TempDir(), "defaults.safetensors")
	runPyTorch(t, drawDefaults, path)
	file, err := tensorfile.Open(path)
	require.NoError(t, err)
	defer file.Close()

	for _, config := range []goblock.Config{
		{Kind: goblock.EncoderLayer},
		{Kind: goblock.DecoderLayer},
		{Kind: goblock.Transformer, Layers: 1, FinalNorm: true},
		{Kind: goblock.GPT, Layers: 1, FinalNorm: true, Vocab: 50, Context: 9},
	} {
		config.DModel, config.Heads, config.FeedForward = 24, 3, 96
		ours := map[string][]float64{}
		for seed := range uint64(64) {
			model, err := goblock.New[float64](config, seed)
			require.NoError(t, err)
			for name, weight := range model.Weights().StateDict() {
				ours[name] = append(ours[name], weight.Data...)
			}
		}
		drawn := file.Tensors.Under(string(config.Kind))
		require.Len(t, ours, len(drawn))
		for name, stored := range drawn {
			theirs, err := tensorfile.Values[float64](stored)
			require.NoError(t, err)
			require.Len(t, ours[name], len(theirs.Data), name)
			// Two samples of one distribution are further apart than this once in a million times.
			limit := 2.7 * math.Sqrt(2/float64(len(theirs.Data)))
			assert.Less(t, kolmogorovDistance(ours[name], theirs.Data), limit, "%s %s", config.Kind, name)
		}
	}
}

// kolmogorovDistance is the largest gap between the cumulative distributions of two samples of one size.
func kolmogorovDistance(a, b []float64) float64 {
	slices.Sort(a)
	slices.Sort(b)
	widest := 0
	for i, j := 0, 0; i < len(a) && j < len(b); {
		next := min(a[i], b[j])
		for i < len(a) && a[i] == next {
			i++
		}
		for j < len(b) && b[j] == next {
			j++
		}
		widest = max(widest, i-j, j-i)
	}
	return float64(widest) / float64(len(a))
}
