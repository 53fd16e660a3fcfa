package op

// Embed returns scale times the rows of table that ids name, one id for each token of the layout.
// A nil ids names row 0 for every token.
func (p *Pass[T]) Embed(table *Param[T], layout Layout, ids []int64, scale float64) *Value[T] {
	return p.EmbedPadded(table, layout, ids, scale, -1)
}

// EmbedPadded is Embed that gives no gradient to the row pad, which is nn.Embedding's padding_idx.
func (p *Pass[T]) EmbedPadded(table *Param[T], layout Layout, ids []int64, scale float64, pad int) *Value[T] {
	require(ids == nil || len(ids) == layout.Rows(), "the ids do not fit the layout")
	return p.embed(lookup{layout, ids, 0, 0}, table, T(scale), pad)
}

// EmbedPositions returns for each token the row of table for its position, counted from first.
func (p *Pass[T]) EmbedPositions(table *Param[T], layout Layout, first int) *Value[T] {
	return p.embed(lookup{layout, nil, first, 1}, table, 1, -1)
}

// lookup says which row of a table each token takes: its id, or else first + step·position.
type lookup struct {
	Layout
	ids         []int64
	first, step int
}

func (l lookup) index(row int) int {
	if l.ids != nil {
		return int(l.ids[row])
	}
	return l.first + l.step*l.position(row)
}

func (p *Pass[T]) embed(l lookup, table *Param[T], scale T, pad int) *Value[T] {
	w := table.matrix()
	y := p.value(l.Layout, w.In)
	for row := range l.Rows() {
		require(l.index(row) >= 0 && l.index(row) < w.Out, "an id lies outside the table")
		w.Row(y.row(y.Data, row), l.index(row), scale)
	}
	if p.Record {
		p.record(y, func(grad []T) {
			dTable := table.packed(p.runningGradient(table))
			for row := range l.Rows() {
				if l.index(row) != pad {
					dTable.AddToRow(l.index(row), y.row(grad, row), scale)
				}
			}
		})
	}
	return y
}
