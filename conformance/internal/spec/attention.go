package spec

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/goblock/arch"
)

var parts = [3]string{"q", "k", "v"}

// attention runs one attention. Its masks are the inputs that start with source.
func (p *Pass) attention(a *arch.Attention, x, memory *Array, source string) *Array {
	p.Attention = a
	name, traits := a.Path, traitIf(a.Cross, Cross)|traitIf(a.Rotary != nil, Rotary)|traitIf(a.KVHeads != a.Heads, Grouped)
	traits |= traitIf(a.QNorm != nil, HeadsNormed) | traitIf(a.Cap > 0, Capped) | traitIf(a.Window > 0, Windowed) |
		traitIf(a.ALiBi, ALiBi) | traitIf(a.Relative != nil, Relative) | traitIf(a.Scale != 0, Scaled)
	p.usual.Cap, p.usual.Window, p.usual.Scale = a.Cap, a.Window, func(d Dims) float64 { return cmp.Or(a.Scale, 1/math.Sqrt(float64(d.Width))) }
	s := p.steps(Site{Kind: AtAttention, Stage: name, Name: name, Traits: traits})
	q, k, v := p.project(a, traits, s, s.Sources(x, s.Read(p, memory)))

	d := Dims{Batch: q.Shape[0], Heads: q.Shape[1], Queries: q.Shape[2], Keys: k.Shape[2], Width: q.Shape[3]}
	if keyHeads := k.Shape[1]; keyHeads != d.Heads {
		shared := list.Map(Count(0, d.Heads), func(head int) int { return s.KeyHead(head, d.Heads, keyHeads) })
		k, v = p.Take(k, 1, shared), p.Take(v, 1, shared)
	}

	scale, masks, drop := s.Scale(d), p.masks(name, source, d), p.attentionDropout(name, d)
	v, table := p.Permute(v, 0, 1, 3, 2), p.relativeTable(a)
	context := p.stage(name+".context", p.byQueries(d, s.AllQueries, []*Array{q, k, v, table}, func(q *Array) *Array {
		p.sumAs(&p.usual) // those over a head's width are short
		products := p.measured(&p.result.Product, p.product(q, k))
		scores, values := p.capped(p.measured(&p.result.Stored, p.Scale(p.capped(products, s, -1), scale)), s, 0), make([]*Array, len(masks))
		scores = p.byDistance(a, s, table, scores)
		for i, m := range masks {
			values[i] = m.values()
			scores = m.hide(p, scores, values[i])
		}
		p.sumAs(s)
		weights := s.Softmax(p, p.capped(scores, s, 1), s.Normalise)
		for i, m := range masks {
			weights = m.after(p, weights, values[i])
		}
		if p.Scores.Rows == d.Queries {
			p.stage(name+".weights", weights)
		}
		return p.product(drop(p, weights), v)
	}))

	return p.sequenceStage(name, p.linear(name, "", &a.Out, arch.OutProjection, s.Merge(p, context)))
}

// project returns the queries, keys and values, split into heads.
func (p *Pass) project(a *arch.Attention, traits Trait, s *Steps, sources [3]*Array) (q, k, v *Array) {
	name, weightName, biasName := a.Path, a.Path+".in_proj_weight", a.Path+".in_proj_bias"
	weights := p.matrix(Site{Stage: name, Name: weightName, Role: arch.InProjection}, p.weight(weightName))
	biases := p.optional(biasName)
	var heads [3]*Array
	for part, letter := range parts {
		weight := p.matrix(Site{Stage: name, Name: weightName + "[" + letter + "]", Role: arch.InProjection, Traits: Slice}, s.UnpackWeight(p, weights, part))
		var bias *Array
		if biases != nil {
			bias = p.bias(Site{Stage: name, Name: biasName + "[" + letter + "]", Role: arch.InProjection}, s.UnpackBias(p, biases, part))
		}
		site := Site{Kind: AtProjection, Stage: name, Name: name + "." + letter, Traits: traits & (Cross | Grouped | Rotary | HeadsNormed | Windowed)}
		if p.usual.Turn, p.usual.HeadNorm = a.Rotary != nil, [3]*arch.Norm{a.QNorm, a.KNorm}[part]; a.Rotary != nil {
			p.usual.Rotary = *a.Rotary
			site.Traits |= traitIf(a.Rotary.Width < a.HeadWidth, Partial) | traitIf(a.Rotary.Scaling.Kind != "", Scaled)
		}
		if letter == "v" {
			site.Traits, p.usual.Turn = site.Traits&(Cross|Grouped)|traitIf(a.Rotary != nil, Unturned), false
		}
		heads[part] = p.stage(site.Name, p.heads(site, p.Linear(sources[part], weight, bias), a.Rows()[part]/a.HeadWidth))
	}
	return heads[0], heads[1], heads[2]
}

// heads splits the queries, keys or values into heads, and applies any norm and RoPE.
func (p *Pass) heads(site Site, x *Array, count int) *Array {
	s := p.steps(site)
	normalise := func(x *Array) *Array {
		if s.HeadNorm == nil {
			return x
		}
		// A norm of the whole width goes over a token's heads side by side.
		tokens := p.Permute(x, 0, 2, 1, 3)
		runs := p.Reshape(tokens, len(x.Data)/s.HeadNorm.Width, s.HeadNorm.Width)
		return p.Permute(p.Reshape(p.norm(s.HeadNorm.Path, s.HeadNorm, runs), tokens.Shape...), 0, 2, 1, 3)
	}
	if x = s.Split(p, x, count); !s.NormLast {
		x = normalise(x)
	}
	if s.Turn {
		x = s.Rotate(p, x, s, p.positions(site.Stage, site.Name, x.Shape[2]))
	}
	if s.NormLast {
		x = normalise(x)
	}
	return x
}

// capped applies any cap, if this is the place for it.
func (p *Pass) capped(x *Array, s *Steps, place int) *Array {
	if s.Cap == 0 || s.CapAt != place {
		return x
	}
	return p.Apply(s.Capping(s.Cap), x)
}

// byQueries returns attend(q), where read holds the queries and then all else that attend reads, or nil. Scores grow with the square of the length,
// so unless all is set, a long attention takes a few queries at a time, and reuses their memory.
func (p *Pass) byQueries(d Dims, all bool, read []*Array, attend func(q *Array) *Array) *Array {
	const mostScores, scoresInHand, fewestRows = 1 << 18, 1 << 14, 8
	perQuery := d.Batch * d.Heads * d.Keys
	if d.Rows = d.Queries; all || perQuery*d.Queries <= mostScores {
		p.Scores = d
		return attend(read[0])
	}

	// each calls visit with some queries' context, and the places of its elements in the whole context.
	rows, context := max(scoresInHand/perQuery, fewestRows, d.Width/2), p.Zeros(read[0].Shape...)
	each := func(visit func(part *Array, place func(i int) int)) {
		outer := p.memory
		p.memory = newMemory(16 * rows * perQuery)
		for d.First = 0; d.First < d.Queries; d.First += rows {
			d.Rows = min(rows, d.Queries-d.First)
			p.Scores = d
			visit(attend(p.Take(read[0], 2, Count(d.First, d.Rows))), func(i int) int {
				return (i/(d.Rows*d.Width)*d.Queries+d.First)*d.Width + i%(d.Rows*d.Width)
			})
			p.memory.reset()
		}
		p.memory = outer
	}

	taping := p.taping
	p.taping = false
	each(func(part *Array, place func(int) int) {
		for i, value := range part.Data {
			context.Data[place(i)] = value
		}
	})
	if p.taping = taping; !taping {
		return context
	}

	// The backward pass computes each part again, on a tape of its own.
	p.onBackward(context, func(dy []float64) {
		tape, gradients := p.tape, p.gradients
		kept := map[*Array][]float64{}
		for _, a := range read {
			if a != nil {
				kept[a] = p.gradient(a)
			}
		}
		p.tape = nil
		each(func(part *Array, place func(int) int) {
			p.gradients = maps.Clone(kept)
			seed := p.gradient(part)
			for i := range seed {
				seed[i] = dy[place(i)]
			}
			p.unwind()
			p.tape = nil
		})
		p.tape, p.gradients = tape, gradients
	})
	return context
}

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
