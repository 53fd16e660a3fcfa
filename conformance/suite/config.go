package suite

import (
	"cmp"
	"encoding/json"
	"math"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/arch"
)

// Protocol is the version of the candidate protocol that a Config belongs to.
const Protocol = 1

// The values of Config.Layer.
const (
	Encoder      = "encoder"       // nn.TransformerEncoderLayer
	Decoder      = "decoder"       // nn.TransformerDecoderLayer
	EncoderStack = "encoder_stack" // nn.TransformerEncoder
	DecoderStack = "decoder_stack" // nn.TransformerDecoder
	Transformer  = "transformer"   // nn.Transformer
	GPT          = "gpt"           // a decoder-only language model
	BERT         = "bert"          // an encoder with token, position and type embeddings
)

// The values of Config.DType: "float32" and "float64".
const (
	Float32 = tolerance.Float32
	Float64 = tolerance.Float64
)

// Config is a case's config.json. The first block of keys is always written, under the names of
// PyTorch's constructor. The others are left out at their zero value, which stands for the default;
// where that default is not zero, a method of Config resolves it.
type Config struct {
	Protocol       int     `json:"protocol"`
	Layer          string  `json:"layer"`
	DModel         int     `json:"d_model"`
	NHead          int     `json:"nhead"`
	DimFeedforward int     `json:"dim_feedforward"`
	Activation     string  `json:"activation"` // relu, gelu, gelu_tanh or swiglu
	LayerNormEps   float64 `json:"layer_norm_eps"`
	NormFirst      bool    `json:"norm_first"`
	BatchFirst     bool    `json:"batch_first"`
	Bias           bool    `json:"bias"`
	Dropout        float64 `json:"dropout"`
	Training       bool    `json:"training"`
	Causal         bool    `json:"causal"`
	DType          string  `json:"dtype"`

	// Stacks and models.
	NumLayers        int    `json:"num_layers,omitempty"`
	NumDecoderLayers int    `json:"num_decoder_layers,omitempty"` // see DecoderLayers
	FinalNorm        bool   `json:"final_norm,omitempty"`         // always written for stacks and models
	VocabSize        int    `json:"vocab_size,omitempty"`
	Context          int    `json:"context,omitempty"`
	TieWeights       bool   `json:"tie_weights,omitempty"`
	Positions        string `json:"positions,omitempty"` // "" (learned), sinusoidal or none
	ScaleEmbeddings  bool   `json:"scale_embeddings,omitempty"`
	TypeVocabSize    int    `json:"type_vocab_size,omitempty"`

	// Variants of the block.
	Norm            string  `json:"norm,omitempty"`         // "" (LayerNorm) or rms
	Rope            string  `json:"rope,omitempty"`         // "", halves or neighbours
	RopeBase        float64 `json:"rope_base,omitempty"`    // see RotaryBase
	NumKVHeads      int     `json:"num_kv_heads,omitempty"` // see KVHeads
	HeadDim         int     `json:"head_dim,omitempty"`     // see HeadWidth
	NumExperts      int     `json:"num_experts,omitempty"`
	ExpertsPerToken int     `json:"experts_per_token,omitempty"`
	LayerScale      string  `json:"layer_scale,omitempty"` // "", channel or scalar

	// Decoding through a key-value cache.
	Chunks   []int `json:"chunks,omitempty"`
	Generate int   `json:"generate,omitempty"`

	// Gradients and training.
	Gradients      bool    `json:"gradients,omitempty"`
	Loss           string  `json:"loss,omitempty"` // "" or cross_entropy
	LabelSmoothing float64 `json:"label_smoothing,omitempty"`
	IgnoreIndex    *int64  `json:"ignore_index,omitempty"` // see IgnoredTarget
	Optimizer      string  `json:"optimizer,omitempty"`    // "", adam or adamw
	LR             float64 `json:"lr,omitempty"`           // see Adam, as for the next three
	Beta1          float64 `json:"beta1,omitempty"`
	Beta2          float64 `json:"beta2,omitempty"`
	AdamEps        float64 `json:"adam_eps,omitempty"`
	WeightDecay    float64 `json:"weight_decay,omitempty"`
	Warmup         int     `json:"warmup,omitempty"`
	Schedule       string  `json:"schedule,omitempty"` // "" (constant) or inverse_sqrt
	Steps          int     `json:"steps,omitempty"`
}

// Default returns nn.TransformerEncoderLayer(512, 8) in eval mode, but batch first.
func Default() Config {
	return Config{
		Protocol: Protocol, Layer: Encoder, DModel: 512, NHead: 8, DimFeedforward: 2048,
		Activation: "relu", LayerNormEps: 1e-5, BatchFirst: true, Bias: true, Dropout: 0.1, DType: Float32,
	}
}

// Short returns c as goblock takes it.
func (c Config) Short() arch.Config {
	return arch.Config{
		Kind: arch.Kind(c.Layer), DModel: c.DModel, Heads: c.NHead, FeedForward: c.DimFeedforward,
		Activation: arch.Activation(c.Activation), NormFirst: c.NormFirst, BatchFirst: c.BatchFirst,
		NoBias: !c.Bias, Dropout: c.Dropout,
		Eps: cmp.Or(c.LayerNormEps, math.SmallestNonzeroFloat64), // there, 0 is the default

		RMSNorm: c.Norm == "rms", RoPE: arch.RoPE(c.Rope), RoPEBase: c.RopeBase,
		KVHeads: c.NumKVHeads, HeadDim: c.HeadDim, Experts: c.NumExperts, ExpertsPerToken: c.ExpertsPerToken,
		LayerScale: arch.LayerScale(c.LayerScale),

		Layers: c.NumLayers, DecoderLayers: c.NumDecoderLayers, FinalNorm: c.FinalNorm,
		Vocab: c.VocabSize, Context: c.Context, Positions: arch.Positions(c.Positions),
		ScaleEmbeddings: c.ScaleEmbeddings, TieWeights: c.TieWeights, TokenTypes: c.TypeVocabSize,
	}
}

// Model returns the architecture that c stands for. Check c with Validate first.
func (c Config) Model() *arch.Model { return c.Short().Model() }

// IsLayer reports whether c is a single encoder or decoder layer, and not a stack or a model.
func (c Config) IsLayer() bool { return c.Layer == Encoder || c.Layer == Decoder }

// IsModel reports whether c takes token ids.
func (c Config) IsModel() bool { return c.Layer == GPT || c.Layer == BERT }

// HasCrossAttention reports whether c has decoder layers, which attend to a memory.
func (c Config) HasCrossAttention() bool {
	return c.Layer == Decoder || c.Layer == DecoderStack || c.Layer == Transformer
}

// DropsOut reports whether dropout acts, in which case the inputs hold keep-masks.
func (c Config) DropsOut() bool { return c.Training && c.Dropout > 0 }

// IsBasic reports whether c needs only the keys and values that every adapter knows:
// a single torch.nn layer with ReLU or GELU, run forward.
func (c Config) IsBasic() bool { return len(c.Extensions()) == 0 }

// KVHeads returns the number of key and value heads.
func (c Config) KVHeads() int { return cmp.Or(c.NumKVHeads, c.NHead) }

// HeadWidth returns the number of features in one head.
func (c Config) HeadWidth() int { return cmp.Or(c.HeadDim, c.DModel/max(c.NHead, 1)) }

// RotaryBase returns the base of RoPE's wavelengths.
func (c Config) RotaryBase() float64 { return cmp.Or(c.RopeBase, 10000) }

// DecoderLayers returns the depth of an nn.Transformer's decoder.
func (c Config) DecoderLayers() int { return cmp.Or(c.NumDecoderLayers, c.NumLayers) }

// IgnoredTarget returns the target id that the cross-entropy leaves out.
func (c Config) IgnoredTarget() int64 {
	if c.IgnoreIndex == nil {
		return -100
	}
	return *c.IgnoreIndex
}

// Adam returns the optimiser's settings, with torch.optim.Adam's defaults.
func (c Config) Adam() (lr, beta1, beta2, eps float64) {
	return cmp.Or(c.LR, 1e-3), cmp.Or(c.Beta1, 0.9), cmp.Or(c.Beta2, 0.999), cmp.Or(c.AdamEps, 1e-8)
}

// MarshalJSON writes final_norm for every stack and model, even when it is false.
func (c Config) MarshalJSON() ([]byte, error) {
	type fields Config
	if c.IsLayer() {
		return json.Marshal(fields(c))
	}
	return json.Marshal(struct {
		fields
		FinalNorm bool `json:"final_norm"`
	}{fields(c), c.FinalNorm})
}
