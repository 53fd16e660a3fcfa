package op

// Last returns the last token of each sequence.
func (p *Pass[T]) Last(x *Value[T]) *Value[T] {
	p.routes.rows = p.routes.rows[:0]
	for example := range x.Batch {
		p.routes.rows = append(p.routes.rows, x.Layout.row(example, x.Length-1))
	}
	return p.pick(x, Layout{Batch: x.Batch, Length: 1, BatchFirst: x.BatchFirst}, p.routes.rows)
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
