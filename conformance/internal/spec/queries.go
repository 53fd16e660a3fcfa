package spec

// byQueries returns attend(q) for the queries, keys and values given. Scores grow with the square of the length,
// so unless all is set, a long attention takes a few queries at a time, and reuses their memory.
func (p *Pass) byQueries(d Dims, all bool, qkv [3]*Array, attend func(q *Array) *Array) *Array {
	const mostScores, scoresInHand, fewestRows = 1 << 18, 1 << 14, 8
	perQuery := d.Batch * d.Heads * d.Keys
	if d.Rows = d.Queries; all || perQuery*d.Queries <= mostScores {
		p.Scores = d
		return attend(qkv[0])
	}

	// each calls visit with some queries' context, and the places of its elements in the whole context.
	rows, context := max(scoresInHand/perQuery, fewestRows, d.Width/2), p.Zeros(qkv[0].Shape...)
	each := func(visit func(part *Array, place func(i int) int)) {
		outer := p.memory
		p.memory = newMemory(16 * rows * perQuery)
		for d.First = 0; d.First < d.Queries; d.First += rows {
			d.Rows = min(rows, d.Queries-d.First)
			p.Scores = d
			visit(attend(p.Take(qkv[0], 2, count(d.First, d.Rows))), func(i int) int {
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
		dq, dk, dv := p.gradient(qkv[0]), p.gradient(qkv[1]), p.gradient(qkv[2])
		p.tape = nil
		each(func(part *Array, place func(int) int) {
			p.gradients = map[*Array][]float64{qkv[0]: dq, qkv[1]: dk, qkv[2]: dv}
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
