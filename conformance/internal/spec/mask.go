package spec

import (
	"math"
	"slices"
)

// Hidden is the value of a mask where it hides a key.
var Hidden = math.Inf(-1)

// mask is one mask, and how it is applied. Its values are made for the scores in hand, and have their shape.
type mask struct {
	values      func() *Array
	hide, after func(p *Pass, x, mask *Array) *Array
}

// byRow returns an array shaped as the scores in hand. slice counts the heads of all examples, and query counts
// from the start of the sequence.
func (p *Pass) byRow(fill func(row []float64, slice, query int)) *Array {
	d := p.Scores
	m := p.unset(d.Shape()...)
	for row := range d.Batch * d.Heads * d.Rows {
		fill(m.Data[row*d.Keys:][:d.Keys], row/d.Rows, d.First+row%d.Rows)
	}
	return m
}

// Mask returns an array shaped as the scores in hand, of the values that at gives.
func (p *Pass) Mask(at func(example, head, query, key int) float64) *Array {
	return p.byRow(func(row []float64, slice, query int) {
		for key := range row {
			row[key] = at(slice/p.Scores.Heads, slice%p.Scores.Heads, query, key)
		}
	})
}

// At returns one element of an array that is shaped as the scores in hand.
func (p *Pass) At(a *Array, example, head, query, key int) float64 {
	d := &p.Scores
	return a.Data[((example*d.Heads+head)*d.Rows+query-d.First)*d.Keys+key]
}

// HideAfter returns the mask that hides from each query the keys after the last one given.
func (p *Pass) HideAfter(last func(query int) int) *Array {
	return p.byRow(func(row []float64, _, query int) {
		clear(row)
		for key := max(last(query)+1, 0); key < len(row); key++ {
			row[key] = Hidden
		}
	})
}

// masks returns every mask of one attention.
func (p *Pass) masks(stage, source string, d Dims) []mask {
	var masks []mask
	plain := func(values func() *Array) { masks = append(masks, mask{values, p.usual.Hide, p.usual.After}) }
	through := func(s *Steps, values func() *Array) {
		masks = append(masks, mask{func() *Array { return s.Read(p, values()) }, s.Hide, s.After})
	}
	given := func(name string, traits Trait, values func() *Array) {
		through(p.steps(Site{Kind: AtMask, Stage: stage, Name: name, Traits: traits}), values)
	}
	upTo := func(last func(query int) int) func() *Array { return func() *Array { return p.HideAfter(last) } }

	name, paddingName := source+"_mask", source+"_key_padding_mask"
	own := Site{Kind: AtOwnMask, Stage: stage, Name: stage}
	if p.Config.Causal && p.stack != p.Model.Encoder {
		own.Traits = Causal
	}
	traits, builtIn := own.Traits, p.stack.Causal && source != "memory"
	if source == "memory" {
		own.Traits, traits = own.Traits|Cross, Cross
	}
	if p.c.Inputs[paddingName] != nil && (builtIn || p.c.Inputs[name] != nil) {
		own.Traits, traits = own.Traits|Combined, traits|Combined
	}

	switch {
	case source != "memory" && own.Has(Causal) && p.Config.Chunks != nil:
		chunks, last := p.chunks(d.Queries), p.steps(Site{Kind: AtCacheMask, Stage: stage, Name: stage}).LastVisible
		plain(upTo(func(query int) int { return chunks[query].End - 1 })) // later keys do not exist yet
		given("the causal mask", traits, upTo(func(query int) int { return last(query, chunks[query]) }))
	case builtIn:
		given("the causal mask", traits|Causal, upTo(func(query int) int { return query }))
	case p.c.Inputs[name] != nil:
		given(name, traits|p.maskTraits(name), func() *Array { return p.GivenMask(name) })
	}
	if padding := p.c.Inputs[paddingName]; padding != nil {
		p.require(padding.Shape.Equal([]int{d.Batch, d.Keys}), "a padding mask does not fit", padding.Shape, []int{d.Batch, d.Keys})
		read := padding.reader(Hidden)
		given(paddingName, traits&^Causal|Padding|p.maskTraits(paddingName), func() *Array {
			return p.byRow(func(row []float64, slice, _ int) { read(row, slice/d.Heads*d.Keys) })
		})
	}
	s := p.steps(own)
	if last := len(masks) - 1; s.Merged != nil && last > 0 {
		first, second := masks[last-1].values, masks[last].values
		masks = masks[:last-1]
		plain(func() *Array { return s.Merged(p, p.Add(first(), second())) })
	}
	// A mask that a block makes for cross-attention is open to the same faults as one that it is given.
	applied := &p.usual
	if source == "memory" {
		applied = p.steps(Site{Kind: AtMask, Stage: stage, Name: "its own mask in " + stage, Traits: Cross})
	}
	if s.OwnMask != nil {
		through(applied, func() *Array { return s.OwnMask(p, p.Scores) })
	}
	return masks
}

// GivenMask returns the attention mask with this name for the scores in hand, or zeros if there is none.
func (p *Pass) GivenMask(name string) *Array {
	d, m := p.Scores, p.c.Inputs[name]
	if m == nil {
		return p.Zeros(d.Shape()...)
	}
	depth := 1
	if !m.Shape.Equal([]int{d.Queries, d.Keys}) {
		depth = d.Batch * d.Heads
		p.require(m.Shape.Equal([]int{depth, d.Queries, d.Keys}), "a mask does not fit", m.Shape, []int{depth, d.Queries, d.Keys})
	}
	read := m.reader(Hidden)
	return p.byRow(func(row []float64, slice, query int) { read(row, (slice%depth*d.Queries+query)*d.Keys) })
}

func (p *Pass) maskTraits(name string) (traits Trait) {
	m := p.c.Inputs[name]
	if len(m.Shape) == 3 {
		traits = PerHead
	}
	switch {
	case m.bools != nil:
		return traits
	case slices.ContainsFunc(m.Data, func(value float64) bool { return value != 0 && value != Hidden }):
		return traits | Float | Finite
	}
	return traits | Float
}
