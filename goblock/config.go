package goblock

import "github.com/torchparity/torchparity/goblock/arch"

// Config describes a model whose layers follow one pattern. DModel and Heads are required, and package arch
// documents the rest. For any other model, see [Assemble].
type Config = arch.Config

type (
	// Kind says which model a Config builds.
	Kind = arch.Kind
	// Activation is the feed-forward network's nonlinearity.
	Activation = arch.Activation
	// RoPE says which features rotary embeddings turn together.
	RoPE = arch.RoPE
	// Positions is what is added to token embeddings.
	Positions = arch.Positions
	// LayerScale is a learned factor on each branch.
	LayerScale = arch.LayerScale
	// Variants are the ways in which today's models depart from torch.nn's layer.
	Variants = arch.Variants
)

// The values of those types.
const (
	EncoderLayer  = arch.EncoderLayer
	DecoderLayer  = arch.DecoderLayer
	Encoder       = arch.Encoder
	Decoder       = arch.Decoder
	Transformer   = arch.Transformer
	GPT           = arch.GPT
	BERT          = arch.BERT
	Seq2Seq       = arch.Seq2Seq
	AttentionOnly = arch.AttentionOnly

	ReLU        = arch.ReLU
	GELU        = arch.GELU
	GELUTanh    = arch.GELUTanh
	SwiGLU      = arch.SwiGLU
	SiLU        = arch.SiLU
	ReLUSquared = arch.ReLUSquared
	GeGLU       = arch.GeGLU
	GeGLUTanh   = arch.GeGLUTanh
	ReGLU       = arch.ReGLU
	Halves      = arch.Halves
	Neighbours  = arch.Neighbours
	Learned     = arch.Learned
	Sinusoidal  = arch.Sinusoidal
	NoPositions = arch.NoPositions
	PerChannel  = arch.PerChannel
	Scalar      = arch.Scalar
)
