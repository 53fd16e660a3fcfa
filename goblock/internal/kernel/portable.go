package kernel

import (
	"math"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// portable is the plain Go twin of every vector set.
func portable[T tensor.Float]() *Set[T] {
	return &Set[T]{
		Name: "portable",

		Scale:   formula(func(a, _, _, s T) T { return a * s }),
		Add:     formula(func(a, b, _, _ T) T { return a + b }),
		Mul:     formula(func(a, b, _, _ T) T { return a * b }),
		Div:     formula(func(a, b, _, _ T) T { return a / b }),
		MulAdd:  formula(func(a, b, c, _ T) T { return a*b + c }),
		MulDiff: formula(func(a, b, c, _ T) T { return a * (b - c) }),
		ExpLess: formula(func(a, _, _, s T) T { return exp(a - s) }),   // for a ≤ s
		Weight:  formula(func(a, b, c, _ T) T { return exp(a-b) / c }), // for a ≤ b

		ReLU:             formula(func(a, _, _, _ T) T { return max(a, 0) }),
		ReLUBackward:     formula(reluBackward[T]),
		GELU:             formula(func(a, _, _, _ T) T { return gelu(a) }),
		GELUBackward:     gatedBackward[T](gaussian, gaussianDensity),
		GELUTanh:         formula(func(a, _, _, _ T) T { return a * T(tanhGate(float64(a))) }),
		GELUTanhBackward: gatedBackward[T](tanhGate, tanhGateDensity),
		SiLU:             formula(func(a, _, _, _ T) T { return a * T(logistic(float64(a))) }),
		SiLUBackward:     gatedBackward[T](logistic, logisticDensity),

		tile:         portableTile[T],
		transpose:    portableTranspose[T],
		softmax:      portableSoftmax[T],
		norm:         portableNorm[T],
		normBackward: portableNormBackward[T],
		adam:         portableAdam[T],
	}
}

func formula[T tensor.Float](f func(a, b, c, s T) T) Map[T] {
	return func(rows, cols int, dst, a, b, c Matrix[T], s T) {
		if b.Data == nil {
			b = a
		}
		if c.Data == nil {
			c = a
		}
		for row := range rows {
			out, as, bs, cs := dst.row(row, cols), a.row(row, cols), b.row(row, cols), c.row(row, cols)
			for i := range out {
				out[i] = f(as[i], bs[i], cs[i], s)
			}
		}
	}
}

func reluBackward[T tensor.Float](x, grad, _, _ T) T {
	if x <= 0 {
		return 0
	}
	return grad
}

func portableTranspose[T tensor.Float](rows, cols int, dst, src Matrix[T]) {
	for row := range rows {
		for col, value := range src.row(row, cols) {
			dst.Data[col*dst.Stride+row] = value
		}
	}
}

// portableSoftmax takes in more rows of a softmax that runs down each column. It raises top to the
// largest score so far, turns scores into exp(score - top), and adds them to sum.
// Whatever was summed under the old top must be multiplied by fade.
func portableSoftmax[T tensor.Float](rows, cols int, scores, top, sum, fade Matrix[T]) {
	largest, total, fades := top.row(0, cols), sum.row(0, cols), fade.row(0, cols)
	copy(fades, largest)
	for row := range rows {
		for col, score := range scores.row(row, cols) {
			largest[col] = max(largest[col], score)
		}
	}
	for col, old := range fades {
		fades[col] = exp(old - largest[col])
		total[col] *= fades[col]
	}
	for row := range rows {
		weights := scores.row(row, cols)
		for col, score := range weights {
			weights[col] = exp(score - largest[col])
			total[col] += weights[col]
		}
	}
}

// statistics returns what normalises a row: (x - shift - rest)·factor. rest is what rounding left
// of the mean, and centre is 1 to subtract the mean and 0 to keep it.
func statistics[T tensor.Float](row []T, eps, centre T) (shift, rest, factor float64) {
	n, squares := float64(len(row)), 0.0
	for _, x := range row {
		shift += float64(x)
	}
	shift *= float64(centre) / n
	for _, x := range row {
		d := float64(x) - shift
		rest += d
		squares += d * d
	}
	rest *= float64(centre) / n
	return shift, rest, 1 / math.Sqrt(max(squares/n-rest*rest, 0)+float64(eps))
}

func portableNorm[T tensor.Float](rows, cols int, dst, x, gain, bias Matrix[T], eps, centre, _ T) {
	for row := range rows {
		in, out := x.row(row, cols), dst.row(row, cols)
		shift, rest, factor := statistics(in, eps, centre)
		for i, value := range in {
			out[i] = T((float64(value)-shift-rest)*factor)*gain.Data[i] + bias.Data[i]
		}
	}
}

// portableNormBackward sets dx, and adds to dGain and dBias.
func portableNormBackward[T tensor.Float](rows, cols int, dx, x, dy, gain, dGain, dBias Matrix[T], eps, centre, share T) {
	for row := range rows {
		in, grad, out := x.row(row, cols), dy.row(row, cols), dx.row(row, cols)
		shift, rest, factor := statistics(in, eps, centre)
		var mean, slope T
		for i, value := range in {
			out[i] = T((float64(value) - shift - rest) * factor)
			dBias.Data[i] += grad[i]
			dGain.Data[i] += grad[i] * out[i]
			mean += grad[i] * gain.Data[i]
			slope += grad[i] * gain.Data[i] * out[i]
		}
		for i, normalised := range out {
			out[i] = (grad[i]*gain.Data[i] - mean*share*centre - normalised*slope*share) * T(factor)
		}
	}
}

func portableAdam[T tensor.Float](rows, cols int, weight, grad, mean, square Matrix[T],
	coupled, kept, meanRate, beta2, squareRate, unbias, eps, rate T) {
	for row := range rows {
		w, m, v := weight.row(row, cols), mean.row(row, cols), square.row(row, cols)
		for i, g := range grad.row(row, cols) {
			g += w[i] * coupled
			m[i] += (g - m[i]) * meanRate
			v[i] = v[i]*beta2 + g*squareRate*g
			w[i] = w[i]*kept - rate*m[i]/(T(math.Sqrt(float64(v[i])))*unbias+eps)
		}
	}
}

// float32 needs far fewer terms than package math spends, so it takes the vector kernels' polynomials.

// exp returns eˣ for x ≤ 0.
func exp[T tensor.Float](x T) T {
	if sizeOf[T]() == 8 {
		return T(math.Exp(float64(x)))
	}
	return T(singleExp(float64(x)))
}

func singleExp(x float64) float64 {
	if x < -104 { // 0 in float32
		return 0
	}
	const shifter = 0x1.8p52 + 1023 // leaves round(x/ln 2) plus the exponent bias in the low bits
	shifted := x*math.Log2E + shifter
	r, c := x-(shifted-shifter)*math.Ln2, &singleExpCoefficients
	series := c[0] + r*(c[1]+r*(c[2]+r*(c[3]+r*(c[4]+r*(c[5]+r*c[6])))))
	return series * math.Float64frombits(math.Float64bits(shifted)<<52)
}

// gelu returns x·Φ(x).
func gelu[T tensor.Float](x T) T {
	if sizeOf[T]() == 8 {
		return x * T(gaussian(float64(x)))
	}
	a := min(math.Abs(float64(x)), 15) // the tail is 0 from there on
	inverse := 1 / (a + tailCentre)
	u, c := (a-tailCentre)*inverse, &singleTailCoefficients
	ratio := c[0] + u*(c[1]+u*(c[2]+u*(c[3]+u*(c[4]+u*(c[5]+u*(c[6]+u*(c[7]+u*(c[8]+u*c[9]))))))))
	return T(float64(max(x, 0)) - a*ratio*inverse*singleExp(-a*a/2))
}

// gatedBackward is the backward of x·gate(x).
func gatedBackward[T tensor.Float](gate, density func(float64) float64) Map[T] {
	return formula(func(a, grad, _, _ T) T {
		x := float64(a)
		return grad * T(gate(x)+x*density(x))
	})
}

func gaussian(x float64) float64        { return math.Erfc(-x/math.Sqrt2) / 2 }
func gaussianDensity(x float64) float64 { return math.Exp(-x*x/2) / (math.Sqrt2 * math.SqrtPi) }
func logistic(x float64) float64        { return 1 / (1 + math.Exp(-x)) }
func logisticDensity(x float64) float64 { return logistic(x) * logistic(-x) }

// (1 + tanh z)/2 is the logistic function of 2z.
const (
	tanhLinear = 2 * math.Sqrt2 / math.SqrtPi
	tanhCubic  = 0.044715 * tanhLinear
)

func tanhGate(x float64) float64 { return logistic(x * (tanhLinear + tanhCubic*x*x)) }

func tanhGateDensity(x float64) float64 {
	return logisticDensity(x*(tanhLinear+tanhCubic*x*x)) * (tanhLinear + 3*tanhCubic*x*x)
}

// portableTile works in tiles of 3 × 2. Go keeps every product of a step in a register beside the
// sums, so a larger tile spills on x86-64 and runs at half the speed.
func portableTile[T tensor.Float](rows, cols, depth int, c, a Matrix[T], aStep int, b, add, _ Matrix[T]) {
	for row := 0; row < rows; row += 3 {
		height := min(3, rows-row) // rows past the end repeat the last one
		first, second, third := a.At(row, 0).Data, a.At(row+min(1, height-1), 0).Data, a.At(row+height-1, 0).Data
		for col := 0; col < cols; col += 2 {
			sums := threeByTwo(depth, first, second, third, aStep, b.At(0, col))
			for i := range height {
				storeSums(sums[i][:min(2, cols-col)], c, add, row+i, col)
			}
		}
	}
}

func threeByTwo[T tensor.Float](depth int, x, y, z []T, step int, b Matrix[T]) [3][2]T {
	var x0, x1, y0, y1, z0, z1 T
	end := (depth-1)*step + 1
	x, y, z = x[:end], y[:end], z[:end] // one bounds check then serves all three
	for i, j := 0, 1; depth > 0; i, j, depth = i+step, j+b.Stride, depth-1 {
		w1, w0 := b.Data[j], b.Data[j-1]
		x0, x1 = x0+x[i]*w0, x1+x[i]*w1
		y0, y1 = y0+y[i]*w0, y1+y[i]*w1
		z0, z1 = z0+z[i]*w0, z1+z[i]*w1
	}
	return [3][2]T{{x0, x1}, {y0, y1}, {z0, z1}}
}

// storeSums writes sums, plus the addend if there is one, to c from (row, col) on.
func storeSums[T tensor.Float](sums []T, c, add Matrix[T], row, col int) {
	out := c.Data[row*c.Stride+col:][:len(sums)]
	for i, sum := range sums {
		if add.Data != nil {
			sum += add.Data[row*add.Stride+col+i]
		}
		out[i] = sum
	}
}
