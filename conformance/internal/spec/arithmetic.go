package spec

import (
	"math"

	"gonum.org/v1/gonum/floats"
)

// Function is a function of one number, with its derivative.
type Function struct{ Value, Slope func(float64) float64 }

// The activations, and the other functions that the model is made of.
var (
	ReLU = Function{
		func(x float64) float64 { return max(x, 0) },
		func(x float64) float64 {
			if x > 0 {
				return 1
			}
			return 0
		},
	}
	GELU = Gated(Function{
		func(x float64) float64 { return (1 + math.Erf(x/math.Sqrt2)) / 2 },
		func(x float64) float64 { return math.Exp(-x*x/2) / (math.Sqrt2 * math.SqrtPi) },
	})
	TanhGELU = TanhGate(math.Sqrt2 / math.SqrtPi)
	Sqrt     = Function{math.Sqrt, func(x float64) float64 { return 0.5 / math.Sqrt(x) }}

	SiLU        = Gated(Sigmoid(1))
	SquaredReLU = Gated(ReLU)
	Tanh        = Function{math.Tanh, func(x float64) float64 { return 1 - math.Tanh(x)*math.Tanh(x) }}
	exponential = Function{math.Exp, math.Exp}
	logarithm   = Function{math.Log, func(x float64) float64 { return 1 / x }}
	reciprocal  = Function{func(x float64) float64 { return 1 / x }, func(x float64) float64 { return -1 / (x * x) }}
)

// TanhGate returns the tanh approximation of GELU, in which factor stands for sqrt(2/π).
func TanhGate(factor float64) Function {
	tanh := func(x float64) float64 { return math.Tanh(factor * (x + 0.044715*x*x*x)) }
	return Gated(Function{
		func(x float64) float64 { return (1 + tanh(x)) / 2 },
		func(x float64) float64 { return (1 - tanh(x)*tanh(x)) / 2 * factor * (1 + 3*0.044715*x*x) },
	})
}

// Stretched returns outer·f(x/inner).
func Stretched(f Function, inner, outer float64) Function {
	return Function{func(x float64) float64 { return outer * f.Value(x/inner) }, func(x float64) float64 { return outer / inner * f.Slope(x/inner) }}
}

func softCap(limit float64) Function { return Stretched(Tanh, limit, limit) }

// Gated returns x times gate(x).
func Gated(gate Function) Function {
	return Function{
		func(x float64) float64 { return x * gate.Value(x) },
		func(x float64) float64 { return gate.Value(x) + x*gate.Slope(x) },
	}
}

// Sigmoid returns the logistic function of steepness times x.
func Sigmoid(steepness float64) Function {
	value := func(x float64) float64 { return 1 / (1 + math.Exp(-steepness*x)) }
	return Function{value, func(x float64) float64 { return steepness * value(x) * (1 - value(x)) }}
}

// Apply applies f to every element.
func (p *Pass) Apply(f Function, x *Array) *Array {
	y, atZero := p.unset(x.Shape...), f.Value(0) // probes silence whole layers
	for i, value := range x.Data {
		if y.Data[i] = atZero; value != 0 {
			y.Data[i] = f.Value(value)
		}
	}
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			dx, tie := p.gradient(x), 0.0
			if f.Slope(1e-9)-f.Slope(-1e-9) > 0.5 { // it has a kink at 0
				tie = p.tie(x.Data)
			}
			for i, g := range dy {
				dx[i] += g * f.Slope(x.Data[i]-math.Copysign(tie, x.Data[i]))
			}
		})
	}
	return p.rounded(y)
}

// Replace returns x with a value in place of the elements that replaced selects, by their index.
func (p *Pass) Replace(x *Array, value float64, replaced func(i int) bool) *Array {
	y := p.unset(x.Shape...)
	for i := range y.Data {
		if y.Data[i] = x.Data[i]; replaced(i) {
			y.Data[i] = value
		}
	}
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			dx := p.gradient(x)
			for i, g := range dy {
				if !replaced(i) {
					dx[i] += g
				}
			}
		})
	}
	return y
}

// Scale multiplies by a number.
func (p *Pass) Scale(x *Array, factor float64) *Array {
	y := p.unset(x.Shape...)
	floats.ScaleTo(y.Data, factor, x.Data)
	if p.taping {
		p.onBackward(y, func(dy []float64) { floats.AddScaled(p.gradient(x), factor, dy) })
	}
	return p.rounded(y)
}

// Shift adds a number.
func (p *Pass) Shift(x *Array, offset float64) *Array {
	scalar := p.unset()
	scalar.Data[0] = offset
	return p.Add(x, scalar)
}

// Add returns a + b. Here and in Sub, Mul and Div, b is shaped as a, as a's last axes, or as a with a
// last axis of 1.
func (p *Pass) Add(a, b *Array) *Array {
	y := p.spread(b, a)
	addTo(y.Data, a.Data)
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			addTo(p.gradient(a), dy)
			p.collect(b, a, dy)
		})
	}
	return p.rounded(y)
}

// Mul returns a × b, element by element.
func (p *Pass) Mul(a, b *Array) *Array {
	y := p.spread(b, a)
	floats.Mul(y.Data, a.Data)
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			da, db := p.gradient(a), p.spread(b, a).Data
			for i, g := range dy {
				da[i] += g * db[i]
				db[i] = g * a.Data[i]
			}
			p.collect(b, a, db)
		})
	}
	return p.rounded(y)
}

// Sub returns a - b.
func (p *Pass) Sub(a, b *Array) *Array { return p.Add(a, p.Scale(b, -1)) }

// Div returns a / b.
func (p *Pass) Div(a, b *Array) *Array { return p.Mul(a, p.Apply(reciprocal, b)) }

// run returns how many neighbouring elements of like each element of b stands for.
func (p *Pass) run(b, like *Array) int {
	rank := len(like.Shape)
	switch {
	case len(b.Data) == 1:
		return len(like.Data)
	case len(b.Shape) <= rank && b.Shape.Equal(like.Shape[rank-len(b.Shape):]):
		return 1
	}
	p.require(len(b.Shape) == rank && b.width() == 1 && b.Shape[:rank-1].Equal(like.Shape[:rank-1]),
		"shapes do not fit", like.Shape, b.Shape)
	return like.width()
}

// spread repeats b to fill the shape of like.
func (p *Pass) spread(b, like *Array) *Array {
	y, run := p.unset(like.Shape...), p.run(b, like)
	if run == 1 {
		for rest := y.Data; len(rest) > 0; {
			rest = rest[copy(rest, b.Data):]
		}
		return y
	}
	for i, value := range b.Data {
		line := y.Data[i*run:][:run]
		for j := range line {
			line[j] = value
		}
	}
	return y
}

// collect is the backward of spread.
func (p *Pass) collect(b, like *Array, dy []float64) {
	db, run := p.gradient(b), p.run(b, like)
	for i, g := range dy {
		at := i / run % len(db)
		db[at] = p.round(db[at] + g)
	}
}

// Sum adds along the last axis, and leaves it with size 1.
func (p *Pass) Sum(x *Array) *Array {
	y, width := p.withWidth(x, 1), x.width()
	for row := range y.Data {
		y.Data[row] = p.total(x.Data[row*width:][:width])
	}
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			dx := p.gradient(x)
			for i := range dx {
				dx[i] += dy[i/width]
			}
		})
	}
	return y
}

// total adds values in order, as a plain loop does.
func (p *Pass) total(values []float64) float64 {
	if p.options.Rounding == 0 {
		return floats.Sum(values)
	}
	if p.options.Rounding == 1 && !p.halfSums { // the same as below, several times faster
		var sum float32
		for _, value := range values {
			sum += float32(value)
		}
		return float64(sum)
	}
	sum := 0.0
	for _, value := range values {
		sum = p.accumulate(sum + value)
	}
	return sum
}

// Mean averages along the last axis, and leaves it with size 1.
func (p *Pass) Mean(x *Array) *Array { return p.Scale(p.Sum(x), 1/float64(x.width())) }

// MeanSquare averages the squares along the last axis.
func (p *Pass) MeanSquare(x *Array) *Array { return p.Mean(p.Mul(x, x)) }

// Centre subtracts the mean along the last axis.
func (p *Pass) Centre(x *Array) *Array { return p.Sub(x, p.Mean(x)) }

// Softmax normalises along the last axis. A row whose top score is minus infinity is an empty row.
func (p *Pass) Softmax(scores *Array) *Array {
	return p.SoftmaxWithin(scores, -math.MaxFloat64, math.MaxFloat64)
}

// SoftmaxWithin is Softmax that also takes a row for empty when its top score is out of a range.
func (p *Pass) SoftmaxWithin(scores *Array, lowest, highest float64) *Array {
	y, width := p.unset(scores.Shape...), scores.width()
	for row, top := range p.top(scores).Data {
		weights := y.Data[row*width:][:width]
		if top < lowest || top > highest {
			p.result.Emptied = true
			for i := range weights {
				weights[i] = p.options.EmptyRow
			}
			continue
		}
		copy(weights, scores.Data[row*width:])
		if p.half != nil {
			top = p.flipTop(weights, top)
		}
		floats.AddConst(-top, weights)
		exponentiate(p.roundAll(weights))
		total := p.total(weights)
		if p.half != nil {
			total = p.store(total)
		}
		floats.Scale(1/total, weights)
	}
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			dx := p.gradient(scores)
			for start := 0; start < len(dy); start += width {
				mean := 0.0
				for i := start; i < start+width; i++ {
					mean = p.round(mean + dy[i]*y.Data[i])
				}
				for i := start; i < start+width; i++ {
					dx[i] += y.Data[i] * (dy[i] - mean)
				}
			}
		})
	}
	return p.rounded(y)
}

// top returns the largest value along the last axis, or NaN if it holds one. No gradient flows through it.
func (p *Pass) top(x *Array) *Array {
	y, width := p.withWidth(x, 1), x.width()
	for row := range y.Data {
		top := math.Inf(-1)
		for _, value := range x.Data[row*width:][:width] {
			if value > top || math.IsNaN(value) {
				top = value
			}
		}
		y.Data[row] = top
	}
	return y
}

// expSteps is how many equal ratios the table divides a doubling into.
const expSteps = 256

var powersOfTwo = func() (table [expSteps]float64) {
	for i := range table {
		table[i] = math.Exp2(float64(i) / expSteps)
	}
	return table
}()

// exponentiate replaces values that are at most 0 by their exponentials, to two ulps. A long case has tens of
// millions of scores, and math.Exp would take a third of a review's time on them.
func exponentiate(values []float64) {
	// The step is ln 2 / expSteps, in two parts so that a multiple of the first is exact.
	const high, low = 0x1.62e42feep-1 / expSteps, (math.Ln2 - 0x1.62e42feep-1) / expSteps
	for i, x := range values {
		switch {
		case x > -700:
			steps := int(x*(expSteps/math.Ln2) - 0.5)
			r := x - float64(steps)*high - float64(steps)*low
			power := powersOfTwo[steps&(expSteps-1)] * math.Float64frombits(uint64(steps>>8+1023)<<52)
			values[i] = power + power*(r+r*r*(1.0/2+r*(1.0/6+r*(1.0/24))))
		case x < -750:
			values[i] = 0
		default:
			values[i] = math.Exp(x)
		}
	}
}
