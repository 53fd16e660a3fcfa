package op

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// rotation holds, for each position so far, the sine and cosine of position/base^(2i/width) for each i.
type rotation[T tensor.Float] struct {
	base      float64
	width     int
	positions [][]T
}

// waves returns rows of (sin, cos) pairs for at least the first count positions.
func (p *Pass[T]) waves(base float64, width, count int) [][]T {
	index := slices.IndexFunc(p.rotations, func(r *rotation[T]) bool { return r.base == base && r.width == width })
	if index < 0 {
		index, p.rotations = len(p.rotations), append(p.rotations, &rotation[T]{base: base, width: width})
	}
	r := p.rotations[index]
	for position := len(r.positions); position < count; position++ {
		row := make([]T, 0, width+1)
		for i := 0; i < width; i += 2 {
			sin, cos := math.Sincos(float64(position) / math.Pow(base, float64(i)/float64(width)))
			row = append(row, T(sin), T(cos))
		}
		r.positions = append(r.positions, row)
	}
	return r.positions
}

// Sinusoids returns the fixed position signal of the original Transformer, from position first on.
func (p *Pass[T]) Sinusoids(layout Layout, width, first int) *Value[T] {
	y, waves := p.value(layout, width), p.waves(10000, width, first+layout.Length)
	for row := range layout.Rows() {
		copy(y.row(y.Data, row), waves[first+layout.position(row)])
	}
	return y
}

// Rotary holds the settings of rotary position embeddings (RoPE).
type Rotary struct {
	Base      float64
	HeadWidth int
	// Neighbours pairs feature 2i with 2i+1. Otherwise i pairs with i + HeadWidth/2.
	Neighbours bool
}

// Rotate turns each pair of features of each head by an angle that grows with the position.
// The first token of x is at position first.
func (p *Pass[T]) Rotate(x *Value[T], r Rotary, first int) *Value[T] {
	require(r.HeadWidth > 0 && r.HeadWidth%2 == 0 && x.Width%r.HeadWidth == 0, "RoPE needs heads of an even width")
	y := p.rotated(x, x.Data, r, first, 1)
	if p.Record {
		p.record(y, func(grad []T) { p.accumulate(x, p.rotated(x, grad, r, first, -1).Data) })
	}
	return y
}

func (p *Pass[T]) rotated(x *Value[T], data []T, r Rotary, first int, direction T) *Value[T] {
	y, waves := p.like(x), p.waves(r.Base, r.HeadWidth, first+x.Length)
	step, partner := 1, r.HeadWidth/2
	if r.Neighbours {
		step, partner = 2, 1
	}
	for row := range x.Rows() {
		wave := waves[first+x.position(row)]
		for head := 0; head < x.Width; head += r.HeadWidth {
			in, out := x.row(data, row)[head:], y.row(y.Data, row)[head:]
			for pair := range r.HeadWidth / 2 {
				i, sin, cos := pair*step, wave[2*pair]*direction, wave[2*pair+1]
				a, b := in[i], in[i+partner]
				out[i], out[i+partner] = a*cos-b*sin, b*cos+a*sin
			}
		}
	}
	return y
}
