package spec

import (
	"cmp"
	"math"
	"math/bits"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/goblock/arch"
)

// Rotate applies RoPE: each pair of features turns by the position times the pair's frequency.
func (p *Pass) Rotate(x *Array, s *Steps, positions []int) *Array {
	r, width := s.Rotary, x.width()
	cos, sin, partner := p.Zeros(len(positions), width), p.Zeros(len(positions), width), Count(0, width)
	floats.AddConst(1, cos.Data)
	magnitude := cmp.Or(r.Scaling.Magnitude, 1)
	features := func(pairing arch.RoPE, pair int) [2]int {
		if pairing == arch.Neighbours {
			return [2]int{2 * pair, 2*pair + 1}
		}
		return [2]int{pair, pair + r.Width/2}
	}
	p.require(r.Width <= width, "RoPE is wider than a head", []int{r.Width}, x.Shape)
	signs := p.Zeros(width)
	for pair := range r.Width / 2 {
		both, frequency := features(r.Pairing, pair), s.Frequency(r, pair)
		for i, feature := range both {
			partner[feature], signs.Data[feature] = both[1-i], s.Sines[i]
		}
		for t, position := range positions {
			sine, cosine := math.Sincos(s.Angle(p, position, frequency))
			for _, feature := range features(cmp.Or(s.Table, r.Pairing), pair) {
				cos.Data[t*width+feature], sin.Data[t*width+feature] = magnitude*cosine, magnitude*sine
			}
		}
	}
	if p.half != nil {
		p.rounded(cos)
	}
	return p.Add(p.Mul(x, cos), p.Mul(p.Take(x, 3, partner), p.Mul(sin, signs)))
}

// frequency returns how far a pair of features turns from one position to the next.
func frequency(r arch.Rotary, pair int) float64 {
	plain, s := math.Pow(r.Base, -2*float64(pair)/float64(r.Width)), r.Scaling
	blend := func(kept float64) float64 {
		kept = max(0, min(1, kept))
		return kept*plain + (1-kept)*plain/s.Factor
	}
	switch s.Kind {
	case "linear":
		return blend(0)
	case "llama3":
		turns := float64(s.Context) * plain / (2 * math.Pi)
		return blend((turns - s.Low) / (s.High - s.Low))
	case "yarn":
		// The pair that turns so many times within the context, which need not be a whole number.
		turning := func(times float64) float64 {
			return float64(r.Width) * math.Log(float64(s.Context)/(times*2*math.Pi)) / (2 * math.Log(r.Base))
		}
		fastest, slowest := math.Max(math.Floor(turning(s.High)), 0), math.Min(math.Ceil(turning(s.Low)), float64(r.Width-1))
		if slowest == fastest {
			slowest += 0.001
		}
		return blend((slowest - float64(pair)) / (slowest - fastest))
	}
	return plain
}

// relativeTable returns the weights of T5's bias, as one vector, or nil.
func (p *Pass) relativeTable(a *arch.Attention) *Array {
	if a.Relative == nil {
		return nil
	}
	scope := p.scope
	p.scope = "" // layers share it
	table := p.weight(a.Relative.Path + ".weight")
	p.scope = scope
	return p.Reshape(table, len(table.Data))
}

// byDistance adds to the scores in hand what depends on how far a key is from a query.
func (p *Pass) byDistance(a *arch.Attention, s *Steps, table, scores *Array) *Array {
	d := p.Scores
	if a.ALiBi {
		slopes := list.Map(Count(0, d.Heads), func(head int) float64 { return s.Slope(head, d) })
		// Adding the query's position to a whole row changes nothing but the rounding. Bloom and others leave it in.
		scores = p.Add(scores, p.rounded(p.Mask(func(_, head, query, key int) float64 {
			if s.SignedDistance {
				return slopes[head] * float64(key)
			}
			return slopes[head] * float64(query-max(query-key, key-query))
		})))
	}
	if table != nil && s.Bucket != nil {
		offsets := Count(1-d.First-d.Rows, d.Rows+d.Keys) // of each key from the last query in hand
		buckets := list.Map(offsets, func(offset int) int { return s.Bucket(*a.Relative, offset) })
		places := make([]int, 0, d.Heads*d.Rows*d.Keys)
		for row := range d.Heads * d.Rows {
			for _, bucket := range buckets[d.Rows-1-row%d.Rows:][:d.Keys] {
				places = append(places, bucket*d.Heads+row/d.Rows)
			}
		}
		scores = p.Add(scores, p.Reshape(p.Take(table, 0, places), d.Heads, d.Rows, d.Keys))
	}
	if s.Window > 0 {
		chunks := p.chunks(d.Queries)
		scores = p.Add(scores, p.byRow(func(row []float64, _, query int) {
			applies := s.WindowIn == nil || chunks == nil || s.WindowIn(chunks[query])
			for key := range row {
				if row[key] = 0; applies && (query-key >= s.Window || key-query >= s.Window && !s.WindowOnPast) {
					row[key] = Hidden
				}
			}
		}))
	}
	return scores
}

// Slope returns ALiBi's slope for a head. With n heads, for n a power of two, head h has 2^(-8(h+1)/n). Any
// further heads take the first, third, fifth and so on of the slopes of twice as many.
func Slope(head int, d Dims) float64 {
	n := 1 << (bits.Len(uint(d.Heads)) - 1) // the largest power of two that fits
	if head >= n {
		head, n = 2*(head-n), 2*n
	}
	return math.Pow(2, -8*float64(head+1)/float64(n))
}

// Bucket returns the row of T5's table for a key that lies offset positions after its query.
func Bucket(r arch.Relative, offset int) int {
	available, bucket, distance := r.Buckets, 0, max(-offset, 0)
	if !r.Causal {
		if available /= 2; offset > 0 {
			bucket, distance = available, offset
		}
	}
	near := available / 2 // each of these distances has a bucket of its own
	if distance < near {
		return bucket + distance
	}
	// The other buckets divide the way from near to r.Distance into equal ratios.
	far, ratio := 0, float64(r.Distance)/float64(near)
	for far+1 < available-near && float64(distance) >= float64(near)*math.Pow(ratio, float64(far+1)/float64(available-near))-1e-7 {
		far++
	}
	return bucket + near + far
}

// angle rounds as real blocks do, which compute it in their own precision, or in float32 if that is finer.
func (p *Pass) angle(position int, frequency float64) float64 {
	return p.round(float64(position) * p.round(frequency))
}

// positions returns the position of each token, as a site of the cache sees it.
func (p *Pass) positions(stage, name string, length int) []int {
	positions := Count(0, length)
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
	if p.stack == p.Model.Encoder {
		return nil
	}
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
