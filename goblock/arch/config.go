package arch

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
)

// Kind is the kind of model.
type Kind string

// The kinds, and what they are in PyTorch.
const (
	EncoderLayer  Kind = "encoder"       // nn.TransformerEncoderLayer, the default
	DecoderLayer  Kind = "decoder"       // nn.TransformerDecoderLayer
	Encoder       Kind = "encoder_stack" // nn.TransformerEncoder
	Decoder       Kind = "decoder_stack" // nn.TransformerDecoder
	Transformer   Kind = "transformer"   // nn.Transformer, with FinalNorm set
	GPT           Kind = "gpt"           // embeddings, causal encoder layers and a head: GPT-2, Llama
	BERT          Kind = "bert"          // normed embeddings and encoder layers
	Seq2Seq       Kind = "seq2seq"       // shared embeddings, an encoder, a causal decoder and a head: T5
	AttentionOnly Kind = "attention"     // self-attention, with no norm, skip or feed-forward network
)

// Activation is the feed-forward network's nonlinearity.
type Activation string

// The activations.
const (
	ReLU     Activation = "relu" // the default
	GELU     Activation = "gelu"
	GELUTanh Activation = "gelu_tanh"
	SwiGLU   Activation = "swiglu" // silu(linear_gate(x))·linear1(x)

	SiLU        Activation = "silu"
	ReLUSquared Activation = "relu_squared"
	GeGLU       Activation = "geglu"
	GeGLUTanh   Activation = "geglu_tanh"
	ReGLU       Activation = "reglu"
)

// gates gives the function that each gated activation applies to its gate.
var gates = map[Activation]Function{SwiGLU: "silu", GeGLU: "gelu", GeGLUTanh: "gelu_tanh", ReGLU: "relu"}

// RoPE says which features rotary position embeddings turn together. The default is no RoPE.
type RoPE string

// The pairings.
const (
	Halves     RoPE = "halves"     // i with i + HeadDim/2, as in Hugging Face's Llama
	Neighbours RoPE = "neighbours" // 2i with 2i + 1, as in the original paper
)

// Positions is what a GPT or BERT adds to its token embeddings.
type Positions string

// The position signals.
const (
	Learned     Positions = "learned" // the default
	Sinusoidal  Positions = "sinusoidal"
	NoPositions Positions = "none"
)

// LayerScale is a learned factor on each residual branch. The default is none.
type LayerScale string

// The factors.
const (
	PerChannel LayerScale = "channel" // LayerScale
	Scalar     LayerScale = "scalar"  // ReZero
)

func (c Config) scale(path string) *Scale {
	return map[LayerScale]*Scale{PerChannel: {at(path), c.DModel}, Scalar: {at(path), 1}}[c.LayerScale]
}

// Config is the short way to say a model. DModel and Heads are required. The other zero values are PyTorch's
// defaults, except that Dropout is 0.
type Config struct {
	Kind Kind

	DModel, Heads int
	FeedForward   int // dim_feedforward; 0 means 2048
	Activation    Activation
	NormFirst     bool
	BatchFirst    bool    // token ids are always (batch, length)
	NoBias        bool    // bias=False
	Eps           float64 // layer_norm_eps; 0 means 1e-5
	Dropout       float64 // acts only in a pass that is Training

	RMSNorm                  bool
	RoPE                     RoPE
	RoPEBase                 float64 // 0 means 10000
	KVHeads                  int     // for grouped-query attention; 0 means Heads
	HeadDim                  int     // 0 means DModel / Heads
	Experts, ExpertsPerToken int     // for a mixture of experts
	LayerScale               LayerScale
	Variants

	Layers        int // of a stack or model
	DecoderLayers int // of a Transformer or a Seq2Seq; 0 means Layers
	FinalNorm     bool

	Vocab           int // of a GPT or BERT
	Context         int // the longest sequence; it may be 0, for no limit, unless positions are learned
	Positions       Positions
	ScaleEmbeddings bool // by √DModel
	TieWeights      bool // the head is the token embedding
	NoHead          bool // a GPT gives its last hidden state, and no logits
	TokenTypes      int  // of a BERT
	// With HasPadToken, looking PadToken up gives its row no gradient: it is nn.Embedding's padding_idx.
	HasPadToken bool
	PadToken    int

	// Prefix picks the model where a file holds several that fit, such as "encoder.layers.3", or "." for the top.
	Prefix string
}

// Limits that keep every product of sizes inside an int64.
const (
	MaxSize  = 1 << 24
	maxCount = 1 << 12 // layers, experts and heads
)

func (c Config) isLayer() bool {
	return c.Kind == EncoderLayer || c.Kind == DecoderLayer || c.Kind == AttentionOnly
}
func (c Config) takesTokens() bool { return c.Kind == GPT || c.Kind == BERT || c.Kind == Seq2Seq }
func (c Config) hasEncoder() bool  { return c.Kind == Transformer || c.Kind == Seq2Seq }
func (c Config) decodes() bool     { return c.Kind == DecoderLayer || c.Kind == Decoder || c.hasEncoder() }

// filled returns c with its defaults filled in.
func (c Config) filled() Config {
	c.Kind, c.Activation, c.Positions = cmp.Or(c.Kind, EncoderLayer), cmp.Or(c.Activation, ReLU), cmp.Or(c.Positions, Learned)
	c.FeedForward, c.Eps, c.RoPEBase = cmp.Or(c.FeedForward, 2048), cmp.Or(c.Eps, 1e-5), cmp.Or(c.RoPEBase, 10000)
	c.KVHeads, c.DecoderLayers = cmp.Or(c.KVHeads, c.Heads), cmp.Or(c.DecoderLayers, c.Layers)
	c.BatchFirst = c.BatchFirst || c.takesTokens()
	c.HeadDim = cmp.Or(c.HeadDim, c.DModel/max(c.Heads, 1))
	return c
}

// Resolve returns c with its defaults filled in, or the first thing wrong with it.
func (c Config) Resolve() (Config, error) {
	filled := c.filled()
	if err := filled.checkValues(); err != nil {
		return c, err
	}
	if c.HeadDim == 0 && c.DModel%c.Heads != 0 {
		return c, fmt.Errorf("config: DModel %d does not divide into %d heads", c.DModel, c.Heads)
	}
	if err := c.CheckVariants(); err != nil {
		return c, fmt.Errorf("config: %w", err)
	}
	return filled, filled.checkFit()
}

func (c Config) checkValues() error {
	return cmp.Or(
		oneOf("Kind", c.Kind, EncoderLayer, DecoderLayer, Encoder, Decoder, Transformer, GPT, BERT, Seq2Seq, AttentionOnly),
		oneOf("Activation", c.Activation, ReLU, GELU, GELUTanh, SwiGLU, SiLU, ReLUSquared, GeGLU, GeGLUTanh, ReGLU),
		oneOf("RoPE", c.RoPE, "", Halves, Neighbours),
		oneOf("Positions", c.Positions, Learned, Sinusoidal, NoPositions),
		oneOf("LayerScale", c.LayerScale, "", PerChannel, Scalar),
		between("DModel", c.DModel, 1, MaxSize),
		between("Heads", c.Heads, 1, maxCount),
		between("FeedForward", c.FeedForward, 1, MaxSize),
		between("KVHeads", c.KVHeads, 1, c.Heads),
		between("HeadDim", c.HeadDim, 0, MaxSize),
		between("Eps", c.Eps, 0, math.MaxFloat32),
		between("Dropout", c.Dropout, 0, 1),
		between("RoPEBase", c.RoPEBase, math.SmallestNonzeroFloat32, math.MaxFloat32),
		between("Experts", c.Experts, 0, maxCount),
		between("ExpertsPerToken", c.ExpertsPerToken, min(c.Experts, 1), c.Experts),
		between("Layers", c.Layers, 0, maxCount),
		between("DecoderLayers", c.DecoderLayers, 0, maxCount),
		between("Vocab", c.Vocab, 0, MaxSize),
		between("Context", c.Context, 0, MaxSize),
		between("PadToken", c.PadToken, 0, max(c.Vocab-1, 0)),
		between("TokenTypes", c.TokenTypes, 0, MaxSize),
	)
}

// checkFit checks the settings against each other. One that the kind has no use for is an error.
func (c Config) checkFit() error {
	embeds := c.Vocab > 0 || c.Context > 0 || c.ScaleEmbeddings || c.Positions != Learned
	for _, rule := range []struct {
		broken  bool
		problem string
	}{
		{3*int64(c.Heads)*int64(c.HeadDim) > math.MaxInt, "Heads times HeadDim is too large for this machine"},
		{c.Heads%c.KVHeads != 0, "KVHeads must divide Heads"},
		{c.RoPE != "" && c.rotaryWidth()%2 != 0, "RoPE needs heads of an even width"},
		{c.isLayer() && (c.Layers > 1 || c.FinalNorm), "Layers and FinalNorm need a stack or a model"},
		{!c.isLayer() && c.Layers == 0, "Layers must be at least 1"},
		{!c.hasEncoder() && c.DecoderLayers != c.Layers, "DecoderLayers needs a Transformer"},
		{!c.takesTokens() && embeds, "Vocab, Context, Positions and ScaleEmbeddings need a GPT or a BERT"},
		{c.takesTokens() && c.Vocab == 0, "Vocab must be at least 1"},
		{c.takesTokens() && c.Positions == Learned && c.Context == 0, "learned positions need a Context"},
		{c.Kind != GPT && c.Kind != Seq2Seq && c.TieWeights, "TieWeights needs a GPT"},
		{c.NoHead && (c.Kind != GPT && c.Kind != Seq2Seq || c.TieWeights), "NoHead needs a GPT without TieWeights"},
		{c.HasPadToken && !c.takesTokens(), "HasPadToken needs a GPT or a BERT"},
		{c.PadToken != 0 && !c.HasPadToken, "PadToken needs HasPadToken"},
		{c.Kind != BERT && c.TokenTypes > 0, "TokenTypes needs a BERT"},
	} {
		if rule.broken {
			return fmt.Errorf("config of kind %s: %s", c.Kind, rule.problem)
		}
	}
	return nil
}

func oneOf[S ~string](field string, value S, allowed ...S) error {
	if slices.Contains(allowed, value) {
		return nil
	}
	return fmt.Errorf("config: %s is %q, and must be one of %q", field, value, allowed)
}

func between[N int | float64](field string, value, low, high N) error {
	if value >= low && value <= high {
		return nil
	}
	return fmt.Errorf("config: %s is %v, and must lie between %v and %v", field, value, low, high)
}

// Variants are the ways in which today's models depart from torch.nn's layer. The zero value departs in none.
// Each field is also a key of a case's config.json, and its tags are what package suite knows of that key.
type Variants struct {
	// Biases, if not empty, lists all that have a bias, joined by "+": qkv, out, up (with any gate), down, norm, head.
	Biases string `json:"biases,omitempty" is:"design"`
	// Gain is what a norm multiplies by: its weight, "offset" for 1 + weight, or "none", which has no bias either.
	Gain string `json:"norm_gain,omitempty" is:"design" oneof:"weight offset none"`
	// BranchNorm puts a norm after each branch of a pre-norm layer: "sandwich", or "after" for none before it.
	BranchNorm string `json:"branch_norm,omitempty" is:"design" oneof:"none sandwich after"`
	// Parallel lets attention and the feed-forward network of a pre-norm layer read the same input, through one
	// "shared" norm or two "separate" ones.
	Parallel string `json:"parallel,omitempty" is:"design" oneof:"none shared separate"`
	// QKNorm normalises the queries and keys before any RoPE: each "head", or the "whole" width.
	QKNorm string `json:"qk_norm,omitempty" is:"design" oneof:"none head whole"`
	// Those norms are like the layer's others, but for a kind, an eps or a gain that is given here.
	QKNormKind string  `json:"qk_norm_kind,omitempty" is:"design" oneof:"same layer rms"`
	QKNormEps  float64 `json:"qk_norm_eps,omitempty" is:"size"`
	QKNormGain string  `json:"qk_norm_gain,omitempty" is:"design" oneof:"same weight none"`

	// RoPEFraction is the share of each head that RoPE turns, from its start; 0 means all.
	RoPEFraction float64 `json:"rope_fraction,omitempty" is:"design"`
	// RoPEScaling slows RoPE down by RoPEFactor, for a model that was first trained at length RoPEContext. The
	// others are as in [Scaling], and 0 means the usual value.
	RoPEScaling   string  `json:"rope_scaling,omitempty" is:"design" oneof:"none linear llama3 yarn"`
	RoPEFactor    float64 `json:"rope_factor,omitempty" is:"size" with:"rope_scaling"`
	RoPEContext   int     `json:"rope_context,omitempty" is:"size" with:"rope_scaling"`
	RoPELow       float64 `json:"rope_low,omitempty" is:"size"`
	RoPEHigh      float64 `json:"rope_high,omitempty" is:"size"`
	RoPEMagnitude float64 `json:"rope_magnitude,omitempty" is:"size"`
	// WindowRoPEBase, if not 0, is the base in layers with a window, whose RoPE is then not scaled.
	WindowRoPEBase float64 `json:"window_rope_base,omitempty" is:"size"`

	// ScoreBias adds to self-attention's scores by distance: "alibi", T5's "relative" bias, or "relative_causal",
	// which spends all its buckets on the past, as the decoder of a Seq2Seq always does.
	ScoreBias        string `json:"score_bias,omitempty" is:"design" oneof:"none alibi relative relative_causal"`
	RelativeBuckets  int    `json:"relative_buckets,omitempty" is:"size" with:"score_bias"`  // 0 means 32
	RelativeDistance int    `json:"relative_distance,omitempty" is:"size" with:"score_bias"` // 0 means 128
	// Window, if not 0, hides from self-attention the keys that are this many positions away or more.
	Window int `json:"window,omitempty" is:"design"`
	// WindowLayers has a 1 for each layer with the window and a 0 for each without, and repeats. Empty means all.
	WindowLayers string `json:"window_layers,omitempty" is:"size"`
	// AttentionScale, if not 0, multiplies the scores in place of 1/√(head width).
	AttentionScale float64 `json:"attention_scale,omitempty" is:"design"`
	// ScoreCap and LogitCap, if not 0, turn x into cap·tanh(x/cap). Scores are capped before any bias or mask.
	ScoreCap float64 `json:"score_cap,omitempty" is:"design"`
	LogitCap float64 `json:"logit_cap,omitempty" is:"design model"`
	// HeadScale, if not 0, multiplies what the head is given.
	HeadScale float64 `json:"head_scale,omitempty" is:"design model"`

	// Routing is "plain" where the chosen experts keep their shares of the softmax over all.
	Routing string `json:"routing,omitempty" is:"design" oneof:"renormalised plain"`

	// PositionOffset is the row of the learned positions that the first token takes. With SkipPadding, as in RoBERTa,
	// the token whose id is one less takes that row, and is not counted.
	PositionOffset int  `json:"position_offset,omitempty" is:"design model"`
	SkipPadding    bool `json:"skip_padding,omitempty" is:"design model"`
	// EmbedNorm normalises a GPT's embeddings, as a BERT's always are.
	EmbedNorm bool `json:"embed_norm,omitempty" is:"design model"`
}

// Biased lists the words of Variants.Biases.
var Biased = []string{"qkv", "out", "up", "down", "norm", "head"}

func (c Config) hasBias(part string) bool {
	if c.Biases == "" {
		return !c.NoBias && part != "head"
	}
	return slices.Contains(strings.Split(c.Biases, "+"), part)
}

// rotaryWidth returns how many features of a head RoPE turns.
func (c Config) rotaryWidth() int { return int(cmp.Or(c.RoPEFraction, 1) * float64(c.HeadDim)) }

// CheckVariants reports the first variant that is out of range, or that the other settings leave without meaning.
// It names them by their keys.
func (c Config) CheckVariants() error {
	if c.Variants == (Variants{}) {
		return nil
	}
	for field, value := range reflect.ValueOf(c.Variants).Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch choices := strings.Fields(field.Tag.Get("oneof")); {
		case len(choices) > 0 && !value.IsZero() && !slices.Contains(choices[1:], value.String()):
			return fmt.Errorf("%s is %q, and must be one of %s", key, value, strings.Join(choices[1:], ", "))
		case value.CanInt() && (value.Int() < 0 || value.Int() > MaxSize), value.CanFloat() && !(value.Float() >= 0 && value.Float() <= math.MaxFloat32):
			return fmt.Errorf("%s is %v, which is below 0 or too large", key, value)
		}
	}

	c = c.filled()
	unknownBias := c.Biases != "" && slices.ContainsFunc(strings.Split(c.Biases, "+"), func(part string) bool { return !slices.Contains(Biased, part) })
	tuned, relative := c.RoPELow > 0 || c.RoPEHigh > 0, strings.HasPrefix(c.ScoreBias, "relative")
	hasHead, scaling := c.Kind == GPT || c.Kind == Seq2Seq, c.scaling()
	for _, rule := range []struct {
		broken  bool
		problem string
	}{
		{unknownBias, "biases must be some of " + strings.Join(Biased, ", ") + ", joined by +"},
		{c.hasBias("head") && !hasHead, "a bias in the head needs a model with a head"},
		{(c.BranchNorm != "" || c.Parallel != "") && (!c.NormFirst || c.Kind == AttentionOnly), "branch_norm and parallel need a layer with norm_first"},
		{c.Parallel != "" && c.decodes(), "parallel needs a layer with no cross-attention"},
		{c.QKNorm == "" && (c.QKNormKind != "" || c.QKNormEps > 0 || c.QKNormGain != ""), "qk_norm_kind, qk_norm_eps and qk_norm_gain need qk_norm"},
		{c.RoPE == "" && (c.RoPEFraction > 0 || c.RoPEScaling != "" || c.WindowRoPEBase > 0), "rope_fraction, rope_scaling and window_rope_base need rope"},
		{c.RoPE != "" && (c.RoPEFraction > 1 || c.rotaryWidth() < 2 || c.rotaryWidth()%2 != 0), "rope_fraction must leave an even number of a head's features"},
		{c.RoPEScaling == "" && (c.RoPEFactor > 0 || c.RoPEContext > 0), "rope_factor and rope_context need rope_scaling"},
		{c.RoPEScaling != "" && c.RoPEFactor == 0, "rope_scaling needs rope_factor"},
		{(c.RoPEScaling == "llama3" || c.RoPEScaling == "yarn") && (c.RoPEContext == 0 || scaling.Low >= scaling.High), "this rope_scaling needs rope_context, and rope_low below rope_high"},
		{tuned && c.RoPEScaling != "llama3" && c.RoPEScaling != "yarn", "rope_low and rope_high need llama3 or yarn scaling"},
		{c.RoPEMagnitude > 0 && c.RoPEScaling != "yarn", "rope_magnitude needs yarn scaling"},
		{!relative && (c.RelativeBuckets > 0 || c.RelativeDistance > 0), "relative_buckets and relative_distance need a relative score_bias"},
		{relative && (c.buckets() < 4 || cmp.Or(c.RelativeDistance, 128) <= c.buckets()/2), "relative_buckets must be at least 4, and less than twice relative_distance"},
		{c.Window == 0 && (c.WindowLayers != "" || c.WindowRoPEBase > 0), "window_layers and window_rope_base need window"},
		{strings.Trim(c.WindowLayers, "01") != "", "window_layers must be ones and zeros, such as 110"},
		{(c.LogitCap > 0 || c.HeadScale > 0) && !hasHead, "logit_cap and head_scale need a model with a head"},
		{c.Routing != "" && c.Experts == 0, "routing needs experts"},
		{c.PositionOffset > 0 && (!c.takesTokens() || c.Positions != Learned), "position_offset needs learned positions"},
		{c.SkipPadding && (c.Kind != BERT || c.PositionOffset == 0), "skip_padding needs a BERT with position_offset"},
		{c.EmbedNorm && (!c.takesTokens() || c.Kind == BERT), "embed_norm needs a model of tokens that is no BERT"},
	} {
		if rule.broken {
			return errors.New(rule.problem)
		}
	}
	return nil
}

func (c Config) buckets() int { return cmp.Or(c.RelativeBuckets, 32) }

// scaling fills in the values that the transformers library defaults to.
func (c Config) scaling() Scaling {
	s := Scaling{Kind: c.RoPEScaling, Factor: c.RoPEFactor, Context: c.RoPEContext}
	switch s.Kind {
	case "llama3":
		s.Low, s.High = cmp.Or(c.RoPELow, 1), cmp.Or(c.RoPEHigh, 4)
	case "yarn":
		s.Low, s.High, s.Magnitude = cmp.Or(c.RoPELow, 1), cmp.Or(c.RoPEHigh, 32), cmp.Or(c.RoPEMagnitude, 1+0.1*math.Log(max(s.Factor, 1)))
	}
	return s
}
