package goblock

import (
	"math"
	"math/rand/v2"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

const (
	tokensPath = "embed_tokens"
	headPath   = "head"
)

// Embedding turns token ids into the input of a stack.
type Embedding[T tensor.Float] struct {
	stage                    string
	tokens, positions, types *op.Param[T]
	scale                    float64
	pad                      int // or -1
	sinusoidal               bool
	norm                     *Norm[T]
}

// NewEmbedding takes embed_tokens and, as c asks, embed_positions, embed_types and BERT's embed_norm.
// c's Kind is GPT or BERT.
func NewEmbedding[T tensor.Float](w Weights[T], c Config) *Embedding[T] {
	c = w.resolve(c)
	table := func(name string, rows int) *op.Param[T] {
		return w.At(name).param("weight", (*rand.Rand).NormFloat64, rows, c.DModel)
	}
	e := &Embedding[T]{stage: w.path("embed"), scale: 1, pad: -1, sinusoidal: c.Positions == Sinusoidal}
	if c.HasPadToken {
		e.pad = c.PadToken
	}
	e.tokens = w.At(tokensPath).param("weight", normalButRow(e.pad, c.DModel), c.Vocab, c.DModel)
	if c.ScaleEmbeddings {
		e.scale = math.Sqrt(float64(c.DModel))
	}
	if c.Positions == Learned {
		e.positions = table("embed_positions", c.Context)
	}
	if c.TokenTypes > 0 {
		e.types = table("embed_types", c.TokenTypes)
	}
	if c.Kind == BERT {
		e.norm = NewNorm(w.At("embed_norm"), c)
	}
	return e
}

// Apply embeds ids, the first of each sequence being at position first. Nil types are all 0.
func (e *Embedding[T]) Apply(p *op.Pass[T], layout op.Layout, ids, types []int64, first int) *op.Value[T] {
	mark := p.Mark()
	x := p.EmbedPadded(e.tokens, layout, ids, e.scale, e.pad)
	if e.types != nil {
		x = p.Add(x, p.Embed(e.types, layout, types, 1))
	}
	if e.positions != nil {
		x = p.Add(x, p.EmbedPositions(e.positions, layout, first))
	} else if e.sinusoidal {
		x = p.Add(x, p.Sinusoids(layout, x.Width, first))
	}
	if e.norm != nil {
		x = e.norm.Apply(p, x)
	}
	return p.Release(mark, p.Stage(e.stage, x))
}
