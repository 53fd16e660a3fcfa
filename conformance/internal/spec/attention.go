package spec

import (
	"math"

	"github.com/torchparity/torchparity/goblock/arch"
)

var parts = [3]string{"q", "k", "v"}

// attention runs one attention. Its masks are the inputs that start with source.
func (p *Pass) attention(a *arch.Attention, x, memory *Array, source string) *Array {
	p.Attention = a
	name, traits := a.Path, traitIf(a.Cross, Cross)|traitIf(a.Rotary != nil, Rotary)|traitIf(a.KVHeads != a.Heads, Grouped)
	s := p.steps(Site{Kind: AtAttention, Stage: name, Name: name, Traits: traits})
	q, k, v := p.project(a, traits, s, s.Sources(x, s.Read(p, memory)))

	d := Dims{Batch: q.Shape[0], Heads: q.Shape[1], Queries: q.Shape[2], Keys: k.Shape[2], Width: q.Shape[3]}
	if keyHeads := k.Shape[1]; keyHeads != d.Heads {
		shared := make([]int, d.Heads)
		for head := range shared {
			shared[head] = s.KeyHead(head, d.Heads, keyHeads)
		}
		k, v = p.Take(k, 1, shared), p.Take(v, 1, shared)
	}

	scale, masks, drop := s.Scale(d), p.masks(name, source, d), p.attentionDropout(name, d)
	v = p.Permute(v, 0, 1, 3, 2)
	context := p.stage(name+".context", p.byQueries(d, s.AllQueries, [3]*Array{q, k, v}, func(q *Array) *Array {
		scores, values := p.Scale(p.product(q, k), scale), make([]*Array, len(masks))
		for i, m := range masks {
			values[i] = m.values()
			scores = m.hide(p, scores, values[i])
		}
		weights := s.Softmax(p, scores, s.Normalise)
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
		site := Site{Kind: AtProjection, Stage: name, Name: name + "." + letter, Traits: traits}
		if letter == "v" {
			site.Traits &^= Rotary
		}
		if site.Has(Rotary) {
			p.usual.Rotary = *a.Rotary
		}
		projection := p.steps(site)
		y := projection.Split(p, p.Linear(sources[part], weight, bias), a.Rows()[part]/a.HeadWidth)
		if site.Has(Rotary) {
			y = p.rotate(y, projection.Rotary, p.positions(name, site.Name, y.Shape[2]))
		}
		heads[part] = p.stage(site.Name, y)
	}
	return heads[0], heads[1], heads[2]
}

// rotate applies RoPE: each pair of features turns by the position times the pair's frequency.
func (p *Pass) rotate(x *Array, r arch.Rotary, positions []int) *Array {
	width := x.width()
	cos, sin, partner := p.Zeros(len(positions), width), p.Zeros(len(positions), width), make([]int, width)
	for pair := range width / 2 {
		first, second := pair, pair+width/2
		if r.Pairing == arch.Neighbours {
			first, second = 2*pair, 2*pair+1
		}
		partner[first], partner[second] = second, first
		frequency := math.Pow(r.Base, -2*float64(pair)/float64(width))
		for t, position := range positions {
			sine, cosine := math.Sincos(p.angle(position, frequency))
			cos.Data[t*width+first], cos.Data[t*width+second] = cosine, cosine
			sin.Data[t*width+first], sin.Data[t*width+second] = -sine, sine
		}
	}
	return p.Add(p.Mul(x, cos), p.Mul(p.Take(x, 3, partner), sin))
}

// angle rounds as real blocks do, which compute it in their own precision.
func (p *Pass) angle(position int, frequency float64) float64 {
	return p.round(float64(position) * p.round(frequency))
}

// positions returns the position of each token, as a site of the cache sees it.
func (p *Pass) positions(stage, name string, length int) []int {
	positions := count(0, length)
	if chunks := p.chunks(length); chunks != nil {
		position := p.steps(Site{Kind: AtCachePosition, Stage: stage, Name: name}).Position
		for index, chunk := range chunks {
			positions[index] = position(index, chunk)
		}
	}
	return positions
}

// chunks returns the chunk that each token arrives in, or nil if there is no cache. The spec keeps no
// cache: a token's chunk is all that it takes to say what a cache, right or wrong, lets it see.
func (p *Pass) chunks(length int) []Chunk {
	var chunks []Chunk
	for _, size := range p.Config.Chunks {
		chunk := Chunk{len(chunks), len(chunks) + size}
		for range size {
			chunks = append(chunks, chunk)
		}
	}
	p.require(chunks == nil || len(chunks) == length, "the chunks do not add up to the length", p.Config.Chunks, []int{length})
	return chunks
}
