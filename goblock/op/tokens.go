package op

import "github.com/torchparity/torchparity/goblock/internal/kernel"

// Last returns the last token of each sequence.
func (p *Pass[T]) Last(x *Value[T]) *Value[T] {
	p.routes.rows = p.routes.rows[:0]
	for example := range x.Batch {
		p.routes.rows = append(p.routes.rows, x.Layout.row(example, x.Length-1))
	}
	return p.pick(x, Layout{Batch: x.Batch, Length: 1, BatchFirst: x.BatchFirst}, p.routes.rows)
}

// pieceRows is how many tokens each thread gets of one piece.
const pieceRows = 384

// ByToken returns f(x), for an f that treats each token on its own and keeps the width. A long input goes
// through f in pieces, so that f's wide hidden layer takes a bounded amount of memory and stays in cache.
func (p *Pass[T]) ByToken(x *Value[T], f func(*Value[T]) *Value[T]) *Value[T] {
	pieces := x.Rows() / (pieceRows * p.Threads())
	if pieces < 2 || !p.infers() {
		return f(x)
	}
	y := p.like(x)
	mark := p.Mark()
	for piece := range pieces {
		first, end := piece*x.Rows()/pieces, (piece+1)*x.Rows()/pieces
		part := f(p.Input("", Layout{Batch: 1, Length: end - first}, x.Data[first*x.Width:end*x.Width]))
		require(part.Width == x.Width, "ByToken needs a function that keeps the width")
		to, from := kernel.Rows(y.Data, y.Width).At(first, 0), kernel.Rows(part.Data, y.Width)
		p.engine.Apply(p.engine.Scale, end-first, y.Width, to, from, kernel.Matrix[T]{})
		p.Release(mark, y)
	}
	return y
}

// pick returns some distinct rows of x.
func (p *Pass[T]) pick(x *Value[T], layout Layout, rows []int) *Value[T] {
	y := p.value(layout, x.Width)
	for i, row := range rows {
		copy(y.row(y.Data, i), x.row(x.Data, row))
	}
	if p.Record {
		saved := append([]int(nil), rows...)
		p.record(y, func(grad []T) {
			dx := p.like(x).Data
			clear(dx)
			for i, row := range saved {
				copy(x.row(dx, row), y.row(grad, i))
			}
			p.accumulate(x, dx)
		})
	}
	return y
}
