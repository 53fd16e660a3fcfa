package spec

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Hidden is the value of a mask where it hides a key.
var Hidden = math.Inf(-1)

// mask is one mask at the full size of the scores, and how it is applied.
type mask struct {
	values      *Array
	hide, after func(p *Pass, x, mask *Array) *Array
}

// Mask returns a (batch, heads, queries, keys) array of the values that at gives.
func (p *Pass) Mask(shape tensor.Shape, at func(example, head, query, key int) float64) *Array {
	m := p.Zeros(shape...)
	i := 0
	for example := range shape[0] {
		for head := range shape[1] {
			for query := range shape[2] {
				for key := range shape[3] {
					m.Data[i] = at(example, head, query, key)
					i++
				}
			}
		}
	}
	return m
}

// At returns one element of an array with four axes.
func (a *Array) At(example, head, query, key int) float64 {
	return a.Data[((example*a.Shape[1]+head)*a.Shape[2]+query)*a.Shape[3]+key]
}

// Shape returns the shape of the scores.
func (d Dims) Shape() tensor.Shape { return tensor.Shape{d.Batch, d.Heads, d.Queries, d.Keys} }

// HideAfter returns the mask that hides from each query the keys after the last one given.
func (p *Pass) HideAfter(d Dims, last func(query int) int) *Array {
	return p.Mask(d.Shape(), func(_, _, query, key int) float64 {
		if key > last(query) {
			return Hidden
		}
		return 0
	})
}

// masks returns every mask of one attention.
func (p *Pass) masks(stage, source string, d Dims) []mask {
	var masks []mask
	plain := func(values *Array) { masks = append(masks, mask{values, p.usual.Hide, p.usual.After}) }
	given := func(name string, traits Trait, values *Array) {
		s := p.steps(Site{Kind: AtMask, Stage: stage, Name: name, Traits: traits})
		masks = append(masks, mask{s.Read(p, values), s.Hide, s.After})
	}

	name, paddingName := source+"_mask", source+"_key_padding_mask"
	own := Site{Kind: AtOwnMask, Stage: stage, Name: stage}
	if p.Config.Causal && (source != "src" || p.Config.Layer != suite.Transformer) {
		own.Traits = Causal
	}
	traits, builtIn := own.Traits, p.Config.Layer == suite.GPT
	if source == "memory" {
		own.Traits, traits = own.Traits|Cross, Cross
	}
	if p.c.Inputs[paddingName] != nil && (builtIn || p.c.Inputs[name] != nil) {
		own.Traits, traits = own.Traits|Combined, traits|Combined
	}

	switch {
	case source != "memory" && own.Has(Causal) && p.Config.Chunks != nil:
		chunks, last := p.chunks(d.Queries), p.steps(Site{Kind: AtCacheMask, Stage: stage, Name: stage}).LastVisible
		plain(p.HideAfter(d, func(query int) int { return chunks[query].End - 1 })) // later keys do not exist yet
		given("the causal mask", traits, p.HideAfter(d, func(query int) int { return last(query, chunks[query]) }))
	case builtIn:
		given("the causal mask", traits|Causal, p.HideAfter(d, func(query int) int { return query }))
	case p.c.Inputs[name] != nil:
		values, more := p.attentionMask(name, d)
		given(name, traits|more, values)
	}
	if padding := p.c.Inputs[paddingName]; padding != nil {
		p.require(padding.Shape.Equal([]int{d.Batch, d.Keys}), "a padding mask does not fit", padding.Shape, d.Shape())
		given(paddingName, traits&^Causal|Padding|p.maskTraits(paddingName),
			p.Mask(d.Shape(), func(example, _, _, key int) float64 { return padding.Data[example*d.Keys+key] }))
	}
	s := p.steps(own)
	if last := len(masks) - 1; s.Merged != nil && last > 0 {
		merged := s.Merged(p, p.Add(masks[last-1].values, masks[last].values))
		masks = masks[:last-1]
		plain(merged)
	}
	// A mask that a block makes for cross-attention is open to the same faults as one that it is given.
	applied := &p.usual
	if source == "memory" {
		applied = p.steps(Site{Kind: AtMask, Stage: stage, Name: "its own mask in " + stage, Traits: Cross})
	}
	if s.OwnMask != nil {
		masks = append(masks, mask{applied.Read(p, s.OwnMask(p, d)), applied.Hide, applied.After})
	}
	return masks
}

// GivenMask returns the attention mask with this name at the size of the scores, or zeros if there is none.
func (p *Pass) GivenMask(name string, d Dims) *Array {
	if p.c.Inputs[name] == nil {
		return p.Zeros(d.Shape()...)
	}
	values, _ := p.attentionMask(name, d)
	return values
}

func (p *Pass) attentionMask(name string, d Dims) (*Array, Trait) {
	m, traits := p.c.Inputs[name], p.maskTraits(name)
	if m.Shape.Equal([]int{d.Batch * d.Heads, d.Queries, d.Keys}) {
		return p.Reshape(m, d.Shape()...), traits | PerHead
	}
	p.require(m.Shape.Equal([]int{d.Queries, d.Keys}), "a mask does not fit", m.Shape, d.Shape())
	return p.Mask(d.Shape(), func(_, _, query, key int) float64 { return m.Data[query*d.Keys+key] }), traits
}

func (p *Pass) maskTraits(name string) Trait {
	switch {
	case p.c.bools[name]:
		return 0
	case slices.ContainsFunc(p.c.Inputs[name].Data, func(value float64) bool { return value != 0 && value != Hidden }):
		return Float | Finite
	}
	return Float
}
