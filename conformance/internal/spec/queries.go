package spec

import "maps"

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
