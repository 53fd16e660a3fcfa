package goblock

import "github.com/torchparity/torchparity/goblock/arch"

// Config describes a model whose layers follow one pattern. DModel and Heads are required, and package arch
// documents the rest. For any other model, see [Assemble].
type Config = arch.Config

// The types of Config's fields.
type (
	Kind       = arch.Kind
	Activation = arch.Activation
	RoPE       = arch.RoPE
	Positions  = arch.Positions
	LayerScale = arch.LayerScale
	Variants   = arch.Variants
)

// The values of those fields.
const (
	EncoderLayer, DecoderLayer, Encoder, Decoder = arch.EncoderLayer, arch.DecoderLayer, arch.Encoder, arch.Decoder
	Transformer, GPT, BERT                       = arch.Transformer, arch.GPT, arch.BERT
	Seq2Seq, AttentionOnly                       = arch.Seq2Seq, arch.AttentionOnly

	ReLU, GELU, GELUTanh, SwiGLU     = arch.ReLU, arch.GELU, arch.GELUTanh, arch.SwiGLU
	SiLU, ReLUSquared                = arch.SiLU, arch.ReLUSquared
	GeGLU, GeGLUTanh, ReGLU          = arch.GeGLU, arch.GeGLUTanh, arch.ReGLU
	Halves, Neighbours               = arch.Halves, arch.Neighbours
	Learned, Sinusoidal, NoPositions = arch.Learned, arch.Sinusoidal, arch.NoPositions
	PerChannel, Scalar               = arch.PerChannel, arch.Scalar
)
