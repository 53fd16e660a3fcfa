package suite

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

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
	Seq2Seq      = "seq2seq"       // an encoder and a causal decoder over tokens, with a head
	Attention    = "attention"     // self-attention alone
	Reference    = "reference"     // any PyTorch module, which Config.Reference describes
)

// The values of Config.DType. The two half precisions are sent only when the settings ask for one.
const (
	BFloat16 = tolerance.BFloat16
	Float16  = tolerance.Float16
	Float32  = tolerance.Float32
	Float64  = tolerance.Float64
)

// Config is a case's config.json. The first block of keys is always written, under the names of
// PyTorch's constructor. The others are left out at their zero value, which stands for the default;
// where that default is not zero, a method of Config resolves it. The tags are all that is
// known of a key; see [Keys].
type Config struct {
	Protocol       int     `json:"protocol"`
	Layer          string  `json:"layer" is:"design" oneof:"encoder decoder encoder_stack decoder_stack transformer gpt bert seq2seq attention" with:"num_layers final_norm optimizer"`
	DModel         int     `json:"d_model" is:"size"`
	NHead          int     `json:"nhead" is:"size"`
	DimFeedforward int     `json:"dim_feedforward" is:"size"`
	Activation     string  `json:"activation" is:"design" oneof:"relu gelu gelu_tanh swiglu silu relu_squared geglu geglu_tanh reglu"`
	LayerNormEps   float64 `json:"layer_norm_eps" is:"size"`
	NormFirst      bool    `json:"norm_first" is:"design"`
	BatchFirst     bool    `json:"batch_first" is:"size"`
	Bias           bool    `json:"bias" is:"size"`
	Dropout        float64 `json:"dropout"`
	Training       bool    `json:"training"`
	Causal         bool    `json:"causal"`
	DType          string  `json:"dtype"`

	// Stacks and models.
	NumLayers        int    `json:"num_layers,omitempty" is:"size positive" with:"layer final_norm optimizer"`
	NumDecoderLayers int    `json:"num_decoder_layers,omitempty" is:"size positive" with:"layer"`       // see DecoderLayers
	FinalNorm        bool   `json:"final_norm,omitempty" is:"design" with:"layer num_layers optimizer"` // always written for stacks and models
	VocabSize        int    `json:"vocab_size,omitempty" is:"size model" with:"layer optimizer"`
	Context          int    `json:"context,omitempty" is:"size model" with:"layer optimizer"`
	TieWeights       bool   `json:"tie_weights,omitempty" is:"design model" with:"layer optimizer"`
	Positions        string `json:"positions,omitempty" is:"design model" oneof:"learned sinusoidal none"`
	ScaleEmbeddings  bool   `json:"scale_embeddings,omitempty" is:"design model"`
	TypeVocabSize    int    `json:"type_vocab_size,omitempty" is:"size" with:"layer"`

	// Variants of the block.
	Norm            string  `json:"norm,omitempty" is:"design" oneof:"layer rms"`
	Rope            string  `json:"rope,omitempty" is:"design" oneof:"none halves neighbours"`
	RopeBase        float64 `json:"rope_base,omitempty" is:"size positive" with:"rope"` // see RotaryBase
	NumKVHeads      int     `json:"num_kv_heads,omitempty" is:"design positive"`        // see KVHeads
	HeadDim         int     `json:"head_dim,omitempty" is:"size positive"`              // see HeadWidth
	NumExperts      int     `json:"num_experts,omitempty" is:"design"`
	ExpertsPerToken int     `json:"experts_per_token,omitempty" is:"size" with:"num_experts"`
	LayerScale      string  `json:"layer_scale,omitempty" is:"design" oneof:"none channel scalar"`
	arch.Variants

	// Decoding through a key-value cache.
	Chunks   []int `json:"chunks,omitempty"`
	Generate int   `json:"generate,omitempty" is:"model"`

	// Gradients and training.
	Gradients      bool    `json:"gradients,omitempty"`
	Loss           string  `json:"loss,omitempty" is:"model" oneof:"none cross_entropy" with:"optimizer"`
	LabelSmoothing float64 `json:"label_smoothing,omitempty" with:"loss optimizer"`
	IgnoreIndex    *int64  `json:"ignore_index,omitempty" with:"loss"` // see IgnoredTarget
	Optimizer      string  `json:"optimizer,omitempty" oneof:"none adam adamw"`
	LR             float64 `json:"lr,omitempty" is:"positive" with:"optimizer"` // see Adam, as for the next three
	Beta1          float64 `json:"beta1,omitempty" is:"positive" with:"optimizer"`
	Beta2          float64 `json:"beta2,omitempty" is:"positive" with:"optimizer"`
	AdamEps        float64 `json:"adam_eps,omitempty" is:"positive" with:"optimizer"`
	WeightDecay    float64 `json:"weight_decay,omitempty" with:"optimizer"`
	Warmup         int     `json:"warmup,omitempty" with:"optimizer"`
	Schedule       string  `json:"schedule,omitempty" oneof:"constant inverse_sqrt" with:"optimizer"`
	Steps          int     `json:"steps,omitempty" with:"optimizer"`

	// Reference is the config.json of a model, or the arguments of a constructor. It is no key, and a case that
	// has it has none but protocol, layer, dtype and chunks.
	Reference json.RawMessage `json:"reference,omitempty"`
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
		LayerScale: arch.LayerScale(c.LayerScale), Variants: c.Variants,

		Layers: c.NumLayers, DecoderLayers: c.NumDecoderLayers, FinalNorm: c.FinalNorm,
		Vocab: c.VocabSize, Context: c.Context, Positions: arch.Positions(c.Positions),
		ScaleEmbeddings: c.ScaleEmbeddings, TieWeights: c.TieWeights, TokenTypes: c.TypeVocabSize,
	}
}

// Model returns the architecture that c stands for. Check c with Validate first.
func (c Config) Model() *arch.Model { return c.Short().Model() }

// Parameters counts the learned values.
func (c Config) Parameters() int { return c.Model().Count() }

// IsLayer reports whether c is a single encoder or decoder layer, and not a stack or a model.
func (c Config) IsLayer() bool {
	return c.Layer == Encoder || c.Layer == Decoder || c.Layer == Attention
}

// IsModel reports whether c takes token ids.
func (c Config) IsModel() bool { return c.Layer == BERT || c.HasHead() }

// HasHead reports whether c gives logits. Such a model hides the future with no mask given.
func (c Config) HasHead() bool { return c.Layer == GPT || c.Layer == Seq2Seq }

// HasEncoder reports whether c makes its own memory.
func (c Config) HasEncoder() bool { return c.Layer == Transformer || c.Layer == Seq2Seq }

// HasCrossAttention reports whether c has decoder layers, which attend to a memory.
func (c Config) HasCrossAttention() bool {
	return c.Layer == Decoder || c.Layer == DecoderStack || c.HasEncoder()
}

// IsHalf reports whether c is computed in bfloat16 or float16.
func (c Config) IsHalf() bool { return tolerance.Of(c.DType).Half }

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
	if c.Layer == Reference {
		return json.Marshal(struct {
			Protocol  int             `json:"protocol"`
			Layer     string          `json:"layer"`
			DType     string          `json:"dtype"`
			Chunks    []int           `json:"chunks,omitempty"`
			Gradients bool            `json:"gradients,omitempty"`
			Reference json.RawMessage `json:"reference"`
		}{c.Protocol, c.Layer, c.DType, c.Chunks, c.Gradients, c.Reference})
	}
	if c.IsLayer() {
		return json.Marshal(fields(c))
	}
	return json.Marshal(struct {
		fields
		FinalNorm bool `json:"final_norm"`
	}{fields(c), c.FinalNorm})
}

// ConfigOf is the inverse of Short. It leaves out the keys that have their defaults.
func ConfigOf(a arch.Config) Config {
	c := Default()
	c.Layer, c.DModel, c.NHead, c.DimFeedforward = string(cmp.Or(a.Kind, arch.EncoderLayer)), a.DModel, a.Heads, a.FeedForward
	c.Activation, c.LayerNormEps = string(cmp.Or(a.Activation, arch.ReLU)), unless(cmp.Or(a.Eps, c.LayerNormEps), math.SmallestNonzeroFloat64)
	c.NormFirst, c.BatchFirst, c.Bias, c.Dropout, c.Causal = a.NormFirst, a.BatchFirst || c.IsModel(), !a.NoBias, a.Dropout, c.HasHead()
	if a.RMSNorm {
		c.Norm = "rms"
	}
	c.Rope, c.RopeBase, c.NumKVHeads = string(a.RoPE), unless(a.RoPEBase, c.RotaryBase()), unless(a.KVHeads, a.Heads)
	if a.HeadDim*a.Heads != a.DModel {
		c.HeadDim = a.HeadDim
	}
	c.NumExperts, c.ExpertsPerToken, c.LayerScale = a.Experts, a.ExpertsPerToken, string(a.LayerScale)
	c.NumLayers, c.NumDecoderLayers, c.FinalNorm = a.Layers, unless(a.DecoderLayers, a.Layers), a.FinalNorm
	c.VocabSize, c.Context, c.Positions = a.Vocab, a.Context, string(unless(a.Positions, arch.Learned))
	c.ScaleEmbeddings, c.TieWeights, c.TypeVocabSize = a.ScaleEmbeddings, a.TieWeights, a.TokenTypes
	if c.Variants = a.Variants; a.Biases != "" {
		usual := a
		usual.NoBias, usual.Biases = false, ""
		if c.Bias = true; reflect.DeepEqual(a.Model(), usual.Model()) {
			c.Biases = ""
		}
	}
	return c
}

func unless[V comparable](value, usual V) (zero V) {
	if value == usual {
		return zero
	}
	return value
}

// Validate reports the first setting that is out of range, or that the others leave without meaning.
func (c Config) Validate() error {
	if c.Protocol != Protocol {
		return fmt.Errorf("protocol is %d, and this release speaks %d", c.Protocol, Protocol)
	}
	if c.Layer == Reference && len(c.Reference) > 0 {
		return nil
	}
	if err := c.validateValues(); err != nil {
		return err
	}
	embeddings := c.VocabSize > 0 || c.Context > 0 || c.Positions != "" || c.ScaleEmbeddings
	cached := len(c.Chunks) > 0 || c.Generate > 0
	for _, rule := range []struct {
		broken  bool
		message string
	}{
		{c.DModel < 1 || c.NHead < 1 || c.DimFeedforward < 1, "d_model, nhead and dim_feedforward must be at least 1"},
		{c.HeadDim == 0 && c.DModel%max(c.NHead, 1) != 0, fmt.Sprintf("d_model %d is not divisible by nhead %d", c.DModel, c.NHead)},
		{c.NHead%max(c.KVHeads(), 1) != 0, fmt.Sprintf("nhead %d is not divisible by num_kv_heads %d", c.NHead, c.NumKVHeads)},
		{c.Dropout > 1, "dropout must be from 0 to 1"},
		{c.IsLayer() && (c.NumLayers > 0 || c.FinalNorm), "num_layers and final_norm need a stack or a model"},
		{!c.IsLayer() && c.NumLayers < 1, "layer " + c.Layer + " needs num_layers"},
		{!c.HasEncoder() && c.NumDecoderLayers > 0, "num_decoder_layers needs layer transformer"},
		{c.IsModel() && (c.VocabSize < 1 || c.Context < 1), "layer " + c.Layer + " needs vocab_size and context"},
		{!c.IsModel() && embeddings, "vocab_size, context, positions and scale_embeddings need layer gpt or bert"},
		{c.IsModel() && !c.BatchFirst, "layer " + c.Layer + " is always batch_first"},
		{c.Layer != BERT && c.TypeVocabSize > 0, "type_vocab_size needs layer bert"},
		{!c.HasHead() && (c.TieWeights || c.Loss != "") || c.Layer != GPT && c.Generate > 0, "tie_weights, generate and loss need layer gpt"},
		{c.Rope != "" && c.RoPEFraction == 0 && c.HeadWidth()%2 != 0, fmt.Sprintf("rope needs an even head width, not %d", c.HeadWidth())},
		{c.Rope == "" && c.RopeBase > 0, "rope_base needs rope"},
		{c.ExpertsPerToken > c.NumExperts || c.NumExperts > 0 && c.ExpertsPerToken < 1, "experts_per_token must be from 1 to num_experts"},
		{slices.ContainsFunc(c.Chunks, func(length int) bool { return length < 1 }), "each of chunks must be at least 1"},
		{cached && (!c.Causal || c.Layer == BERT), "chunks and generate need a causal layer or model"},
		{cached && (c.Gradients || c.Optimizer != "" || c.DropsOut()), "chunks and generate exclude gradients, an optimizer and dropout in training"},
		{c.LabelSmoothing > 1, "label_smoothing must be from 0 to 1"},
		{c.Beta1 >= 1 || c.Beta2 >= 1, "beta1 and beta2 must be below 1"},
		{c.Optimizer != "" && c.Steps < 1, "an optimizer needs steps"},
		{c.Schedule != "" && c.Warmup < 1, "schedule inverse_sqrt needs warmup"},
	} {
		if rule.broken {
			return errors.New(rule.message)
		}
	}
	return c.Short().CheckVariants()
}

// validateValues checks each key by itself.
func (c Config) validateValues() error {
	for _, k := range keys {
		switch field := k.of(&c); {
		case len(k.choices) > 0:
			allowed := k.choices
			if k.optional {
				allowed = allowed[1:] // the default is spelled by leaving the key out
			}
			if word := field.String(); !slices.Contains(allowed, word) && (!k.optional || word != "") {
				return fmt.Errorf("%s is %q, and must be one of %s", k.name, word, strings.Join(allowed, ", "))
			}
		case field.CanInt() && field.Int() < 0 || field.CanFloat() && !(field.Float() >= 0):
			return fmt.Errorf("%s is %v, and must be 0 or more", k.name, field)
		}
	}
	return nil
}
