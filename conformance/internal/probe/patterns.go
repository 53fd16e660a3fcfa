package probe

import (
	"math"
	"math/rand/v2"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// mostDrawn is the size of the largest dense matrix that is drawn once and kept in memory.
const mostDrawn = 1 << 22

// tensor returns the weight. A large matrix is made a row at a time, whenever it is read.
func (k weightKey) tensor(p arch.Param) *tensorfile.Tensor {
	count, width := p.Shape.Len(), p.Shape[len(p.Shape)-1]
	pattern, inOrder := k.rows(p, count/width, width)
	fill := func(row int, values []float64) {
		if pattern(row, values); k.look != (look{}) {
			k.look.apply(p, row, values)
		}
	}
	if len(p.Shape) == 2 && count >= mostKept && !inOrder {
		return tensorfile.ByRows(p.Shape[0], width, fill)
	}
	w := tensor.New[float64](p.Shape...)
	for row := range count / width {
		fill(row, w.Data[row*width:][:width])
	}
	return tensorfile.From(w)
}

// rows returns what writes one row of the look's pattern over zeros. If inOrder is set, each row must be made once, in order.
func (k weightKey) rows(p arch.Param, rows, width int) (fill func(row int, values []float64), inOrder bool) {
	generator, isVector := random(k.name), len(p.Shape) == 1
	normal := func(mean, deviation float64) (func(int, []float64), bool) {
		isKept := rows*width <= mostDrawn || p.Role.IsTable()
		return func(row int, values []float64) {
			from := generator
			if !isKept {
				from = rand.New(rand.NewPCG(hash(k.name), uint64(row)))
			}
			for i := range values {
				values[i] = mean + deviation*from.NormFloat64()
			}
		}, isKept
	}
	entries := make([][]entry, rows)
	switch {
	case k.look.scale == 0:
	case k.look.pattern == few && isVector:
		for _, first := range blocksOf(p) {
			for i := first; i < min(first+3, width); i++ {
				entries[0] = append(entries[0], entry{i, 1})
			}
		}
	case k.look.pattern == farFrom0:
		return func(_ int, values []float64) {
			for i := range values {
				values[i] = float64(2*generator.IntN(2) - 1)
			}
		}, true
	case k.look.pattern == signs:
		return k.signRows(generator), true
	case k.look.pattern == firstColumn:
		for row := range rows {
			entries[row] = []entry{{0, 0.9 + 0.2*generator.Float64()}}
		}
	case k.look.pattern == identity:
		blocks := append(blocksOf(p), rows)
		for b, first := range blocks[:len(blocks)-1] {
			for i := range min(blocks[b+1]-first, width) {
				entries[first+i] = []entry{{i, 1}}
			}
		}
	case p.Role.IsTable():
		return normal(0.2, 0.7)
	case isVector && !p.Bias:
		return normal(1, 0.3)
	case isVector:
		return normal(0, 0.3)
	case k.dense:
		return normal(0, 1/math.Sqrt(float64(width)))
	default:
		const perRow = 4
		for i := range perRow * rows {
			entries[i/perRow] = append(entries[i/perRow], entry{generator.IntN(width), generator.NormFloat64() / math.Sqrt(perRow)})
		}
	}
	return func(row int, values []float64) {
		for _, e := range entries[row] {
			values[e.column] = e.value
		}
	}, false
}

// entry is a value in a row that is mostly zeros.
type entry struct {
	column int
	value  float64
}

func (k weightKey) signRows(generator *rand.Rand) func(row int, token []float64) {
	var before []float64
	return func(row int, token []float64) {
		switch {
		case row == 0:
			drawSigns(token, k.headWidth, nil)
		case row%2 == 0:
			drawSigns(token, k.headWidth, generator)
		default:
			floats.ScaleTo(token, -1, before)
		}
		before = append(before[:0], token...)
	}
}

// apply turns a row of the pattern into a row of the weight.
func (l look) apply(p arch.Param, row int, values []float64) {
	if l.pattern == rightAngles {
		l.setRightAngles(row, values, p.Branch.Attention)
	}
	if len(p.Shape) > 1 {
		l.affineAt(p, row).apply(values)
		return
	}
	for i := range values {
		l.affineAt(p, i).apply(values[i : i+1])
	}
}

// affineAt returns the scale and shift of one output.
func (l look) affineAt(p arch.Param, output int) affine {
	if l.keyed {
		if blocks := blocksOf(p); output < blocks[1] {
			return l.queries
		} else if output < blocks[2] {
			return l.keys
		}
	}
	return affine{l.scale, l.shift}
}

func (a affine) apply(values []float64) {
	if a.shift == 0 && a.scale > 0 {
		floats.Scale(a.scale, values)
		return
	}
	for i, value := range values {
		if value != 0 || a.shift != 0 { // a negative scale would turn 0 into -0
			values[i] = value*a.scale + a.shift
		}
	}
}

// blocksOf returns the first row of each matrix that a weight stacks.
func blocksOf(p arch.Param) []int {
	if p.Role != arch.InProjection {
		return []int{0}
	}
	rows := p.Branch.Attention.Rows()
	return []int{0, rows[0], rows[0] + rows[1]}
}
