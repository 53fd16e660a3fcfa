package builtin

import (
	"cmp"
	"math"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
)

// Config translates a case's configuration into goblock's.
func Config(c suite.Config) goblock.Config {
	return goblock.Config{
		Kind: goblock.Kind(c.Layer), DModel: c.DModel, Heads: c.NHead, FeedForward: c.DimFeedforward,
		Activation: goblock.Activation(c.Activation), NormFirst: c.NormFirst, BatchFirst: c.BatchFirst,
		NoBias: !c.Bias, Dropout: c.Dropout,
		Eps: cmp.Or(c.LayerNormEps, math.SmallestNonzeroFloat64), // to goblock, 0 is the default

		RMSNorm: c.Norm == "rms", RoPE: goblock.RoPE(c.Rope), RoPEBase: c.RopeBase,
		KVHeads: c.NumKVHeads, HeadDim: c.HeadDim, Experts: c.NumExperts, ExpertsPerToken: c.ExpertsPerToken,
		LayerScale: goblock.LayerScale(c.LayerScale),

		Layers: c.NumLayers, DecoderLayers: c.NumDecoderLayers, FinalNorm: c.FinalNorm,
		Vocab: c.VocabSize, Context: c.Context, Positions: goblock.Positions(c.Positions),
		ScaleEmbeddings: c.ScaleEmbeddings, TieWeights: c.TieWeights, TokenTypes: c.TypeVocabSize,
	}
}
