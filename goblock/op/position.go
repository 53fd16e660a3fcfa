package op

import (
	"cmp"
	"math"
	"slices"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// rotation holds, for each position so far, the sine and cosine of each pair's angle.
type rotation[T tensor.Float] struct {
	wavelengths
	positions [][]T
}

// wavelengths says how fast the pairs of a width turn.
type wavelengths struct {
	base    float64
	width   int
	scaling arch.Scaling
}

// slowness returns how many positions the pair that starts at feature i takes to turn one radian.
func (w wavelengths) slowness(i int) float64 {
	usual, s := math.Pow(w.base, float64(i)/float64(w.width)), w.scaling
	slowed := 1.0 // how far the frequency is moved towards its scaled value
	switch s.Kind {
	case "":
		return usual
	case "llama3":
		slowed = (s.High - float64(s.Context)/(2*math.Pi*usual)) / (s.High - s.Low)
	case "yarn": // the blend is even in the pair's number, between whole numbers
		pair := func(turns float64) float64 {
			return float64(w.width) / 2 * math.Log(float64(s.Context)/(2*math.Pi*turns)) / math.Log(w.base)
		}
		first, last := max(math.Floor(pair(s.High)), 0), min(math.Ceil(pair(s.Low)), float64(w.width-1))
		slowed = (float64(i/2) - first) / cmp.Or(last-first, 0.001)
	}
	slowed = min(max(slowed, 0), 1)
	return usual / (1 - slowed + slowed/s.Factor)
}

// waves returns rows of (sin, cos) pairs for at least the first count positions.
func (p *Pass[T]) waves(w wavelengths, count int) [][]T {
	index := slices.IndexFunc(p.rotations, func(r *rotation[T]) bool { return r.wavelengths == w })
	if index < 0 {
		index, p.rotations = len(p.rotations), append(p.rotations, &rotation[T]{wavelengths: w})
	}
	r, magnitude := p.rotations[index], cmp.Or(w.scaling.Magnitude, 1)
	for position := len(r.positions); position < count; position++ {
		row := make([]T, 0, w.width+1)
		for i := 0; i < w.width; i += 2 {
			sin, cos := math.Sincos(float64(position) / w.slowness(i))
			row = append(row, T(magnitude*sin), T(magnitude*cos))
		}
		r.positions = append(r.positions, row)
	}
	return r.positions
}

// Sinusoids returns the fixed position signal of the original Transformer, from position first on.
func (p *Pass[T]) Sinusoids(layout Layout, width, first int) *Value[T] {
	y, waves := p.value(layout, width), p.waves(wavelengths{base: 10000, width: width}, first+layout.Length)
	for row := range layout.Rows() {
		copy(y.row(y.Data, row), waves[first+layout.position(row)])
	}
	return y
}

// Rotary holds the settings of rotary position embeddings (RoPE).
type Rotary struct {
	Base      float64
	HeadWidth int
	// Neighbours pairs feature 2i with 2i+1. Otherwise i pairs with i + Width/2.
	Neighbours bool
	// Width is how many features of each head are turned, from the first; 0 means all.
	Width   int
	Scaling arch.Scaling
}

// Rotate turns each pair of features of each head by an angle that grows with the position.
// The first token of x is at position first.
func (p *Pass[T]) Rotate(x *Value[T], r Rotary, first int) *Value[T] {
	r.Width = cmp.Or(r.Width, r.HeadWidth)
	require(r.Width > 0 && r.Width <= r.HeadWidth && r.Width%2 == 0 && x.Width%r.HeadWidth == 0, "RoPE needs heads of an even width")
	y := p.rotated(x, x.Data, r, first, 1)
	if p.Record {
		p.record(y, func(grad []T) { p.accumulate(x, p.rotated(x, grad, r, first, -1).Data) })
	}
	return y
}

func (p *Pass[T]) rotated(x *Value[T], data []T, r Rotary, first int, direction T) *Value[T] {
	y, waves := p.like(x), p.waves(wavelengths{r.Base, r.Width, r.Scaling}, first+x.Length)
	if r.Width < r.HeadWidth {
		copy(y.Data, data)
	}
	step, partner := 1, r.Width/2
	if r.Neighbours {
		step, partner = 2, 1
	}
	for row := range x.Rows() {
		wave := waves[first+x.position(row)]
		for head := 0; head < x.Width; head += r.HeadWidth {
			in, out := x.row(data, row)[head:], y.row(y.Data, row)[head:]
			for pair := range r.Width / 2 {
				i, sin, cos := pair*step, wave[2*pair]*direction, wave[2*pair+1]
				a, b := in[i], in[i+partner]
				out[i], out[i+partner] = a*cos-b*sin, b*cos+a*sin
			}
		}
	}
	return y
}
