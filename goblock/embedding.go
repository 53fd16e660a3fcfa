package goblock

import (
	"errors"
	"slices"

	"github.com/torchparity/torchparity/goblock/arch"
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
	offset                   int
	sinusoidal, skipPadding  bool
	norm                     *Norm[T]
}

// NewEmbedding takes embed_tokens and, as c asks, embed_positions, embed_types and BERT's embed_norm.
// c's Kind is GPT or BERT.
func NewEmbedding[T tensor.Float](w Weights[T], c Config) *Embedding[T] {
	m := w.describe(c)
	if m.Embedding == nil {
		w.problems = append(w.problems, errors.New("config: an embedding needs a GPT or a BERT"))
		return &Embedding[T]{}
	}
	return newEmbedding(w, m)
}

func newEmbedding[T tensor.Float](w Weights[T], m *arch.Model) *Embedding[T] {
	n := m.Embedding
	table := func(t *arch.Table, zeroRow int) *op.Param[T] {
		if t == nil {
			return nil
		}
		return w.At(t.Path).param("weight", normalButRow(zeroRow, m.Width), t.Rows, m.Width)
	}
	e := &Embedding[T]{stage: w.path(n.Path), scale: n.Scale, pad: -1, sinusoidal: n.Sinusoidal, offset: n.Offset, skipPadding: n.SkipPadding}
	if n.Pad != nil {
		e.pad = *n.Pad
	}
	e.tokens, e.positions, e.types, e.norm = table(&n.Tokens, e.pad), table(n.Positions, -1), table(n.Types, -1), newNorm(w, n.Norm)
	return e
}

// Apply embeds ids, the first of each sequence being at position first. Nil types are all 0.
func (e *Embedding[T]) Apply(p *op.Pass[T], layout op.Layout, ids, types []int64, first int) *op.Value[T] {
	return p.Stage(e.stage, e.embed(p, layout, ids, types, first))
}

func (e *Embedding[T]) embed(p *op.Pass[T], layout op.Layout, ids, types []int64, first int) *op.Value[T] {
	mark := p.Mark()
	x := p.EmbedPadded(e.tokens, layout, ids, e.scale, e.pad)
	if e.types != nil {
		x = p.Add(x, p.Embed(e.types, layout, types, 1))
	}
	switch {
	case e.skipPadding:
		x = p.Add(x, p.EmbedPadded(e.positions, layout, countUnpadded(ids, layout.Length, int64(e.offset-1)), 1, e.offset-1))
	case e.positions != nil:
		x = p.Add(x, p.EmbedPositions(e.positions, layout, e.offset+first))
	case e.sinusoidal:
		x = p.Add(x, p.Sinusoids(layout, x.Width, first))
	}
	return p.Release(mark, e.norm.Apply(p, x))
}

// countUnpadded numbers each sequence's tokens from pad + 1, and gives the padding token its own id.
func countUnpadded(ids []int64, length int, pad int64) []int64 {
	positions := slices.Clone(ids)
	for sequence := range slices.Chunk(positions, length) {
		next := pad + 1
		for i, id := range sequence {
			if id != pad {
				sequence[i], next = next, next+1
			}
		}
	}
	return positions
}
