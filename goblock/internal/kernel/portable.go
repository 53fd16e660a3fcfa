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
