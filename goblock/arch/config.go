package arch

import (
	"cmp"
	"fmt"
	"math"
	"slices"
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
