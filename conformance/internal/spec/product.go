package spec

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"
	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Linear returns x·weightᵀ + bias. The bias may be nil.
func (p *Pass) Linear(x, weight, bias *Array) *Array {
	p.require(len(weight.Shape) == 2 && x.width() == weight.width(), "cannot multiply", x.Shape, weight.Shape)
	var y *Array
	if weight.sparse() {
		y = p.sparseProduct(x, weight)
	} else {
		y = p.product(x, weight)
	}
	p.measured(&p.result.Stored, x)
	if p.measured(&p.result.Stored, y); bias == nil {
		return y
	}
	return p.Add(y, bias)
}

// product returns a·bᵀ over the last two axes, where b is one matrix or has the leading axes of a.
// This form is made of dot products, so NaN times a zero weight is NaN, as it is in a real block.
func (p *Pass) product(a, b *Array) *Array {
	leading := b.Shape[:len(b.Shape)-2]
	p.require(a.width() == b.width() && leading.Equal(a.Shape[:len(leading)]), "cannot multiply", a.Shape, b.Shape)
	count, n, k := leading.Len(), b.Shape[len(leading)], b.width()
	m := len(a.Data) / (count * k)
	y := p.withWidth(a, n)
	for i := range count {
		p.gemm(blas.NoTrans, blas.Trans, m, n, k, a.Data[i*m*k:][:m*k], b.Data[i*n*k:][:n*k], y.Data[i*m*n:][:m*n])
	}
	if p.half != nil {
		p.rounded(y)
	}
	if p.taping {
		p.onBackward(y, func(dy []float64) {
			da, db := p.gradient(a), p.gradient(b)
			for i := range count {
				g := dy[i*m*n:][:m*n]
				p.gemm(blas.NoTrans, blas.NoTrans, m, k, n, g, b.Data[i*n*k:][:n*k], da[i*m*k:][:m*k])
				p.gemm(blas.Trans, blas.NoTrans, n, k, m, g, a.Data[i*m*k:][:m*k], db[i*n*k:][:n*k])
			}
		})
	}
	return y
}

// gemm adds the m by n product of a and b to c, in the pass's precision.
func (p *Pass) gemm(transposeA, transposeB blas.Transpose, m, n, k int, a, b, c []float64) {
	strideA, strideB := k, n
	if transposeA == blas.Trans {
		strideA = m
	}
	if transposeB == blas.Trans {
		strideB = k
	}
	p.result.Work += m * n * k / 4
	// With fewer products than this, or shorter sums, calling BLAS costs more than they do.
	const fewest, shortest = 1 << 13, 8
	if (m*n*k < fewest || k < shortest || p.halfSums) && transposeA == blas.NoTrans && transposeB == blas.Trans {
		switch {
		case p.halfSums:
			for i := range m {
				p.addHalfDots(a[i*k:][:k], b, c[i*n:][:n])
			}
		case p.options.Rounding == 0:
			addDots(a, b, c, k)
		default:
			addDots(p.narrowed(0, a), p.narrowed(1, b), c, k)
		}
		return
	}
	if p.options.Rounding == 0 {
		gonum.Implementation{}.Dgemm(transposeA, transposeB, m, n, k, 1, a, strideA, b, strideB, 1, c, n)
		return
	}
	narrowA, narrowB, narrow := p.narrowed(0, a), p.narrowed(1, b), p.buffer(2, len(c))
	clear(narrow)
	gonum.Implementation{}.Sgemm(transposeA, transposeB, m, n, k, 1, narrowA, strideA, narrowB, strideB, 1, narrow, n)
	for i, value := range narrow {
		c[i] += float64(value)
	}
}

// addDots adds a·bᵀ to c, where a and b have k columns. It takes four rows of b at a time, whose sums do not wait for each other.
func addDots[T tensor.Float](a, b []T, c []float64, k int) {
	n := len(b) / k
	for row := range len(a) / k {
		x, sums := a[row*k:][:k], c[row*n:][:n]
		j := 0
		for ; j+4 <= n; j += 4 {
			var s0, s1, s2, s3 T
			b0, b1, b2, b3 := b[j*k:][:k], b[(j+1)*k:][:k], b[(j+2)*k:][:k], b[(j+3)*k:][:k]
			for i, value := range x {
				s0, s1, s2, s3 = s0+value*b0[i], s1+value*b1[i], s2+value*b2[i], s3+value*b3[i]
			}
			four := sums[j:][:4]
			four[0], four[1], four[2], four[3] = four[0]+float64(s0), four[1]+float64(s1), four[2]+float64(s2), four[3]+float64(s3)
		}
		for ; j < n; j++ {
			var sum T
			for i, value := range x {
				sum += value * b[j*k+i]
			}
			sums[j] += float64(sum)
		}
	}
}

// addHalfDots adds to each element of sums the dot product of x and a row of b, in half precision throughout.
func (p *Pass) addHalfDots(x, b, sums []float64) {
	const few = 8 // sums at a time, since each must wait for its own rounding
	for first := 0; first < len(sums); first += few {
		for i, value := range x {
			for j := first; j < min(first+few, len(sums)); j++ {
				sums[j] = p.half.Round(sums[j] + value*b[j*len(x)+i])
			}
		}
	}
}

// buffer returns room for float32 values, which lasts until that buffer is next asked for.
func (p *Pass) buffer(which, size int) []float32 {
	p.buffers[which] = slices.Grow(p.buffers[which][:0], size)
	return p.buffers[which][:size]
}

func (p *Pass) narrowed(buffer int, values []float64) []float32 {
	narrow := p.buffer(buffer, len(values))
	for i, value := range values {
		narrow[i] = float32(value)
	}
	return narrow
}

func (p *Pass) sparseProduct(x, weight *Array) *Array {
	n, k := weight.Shape[0], weight.width()
	y := p.withWidth(x, n)
	for row := range len(x.Data) / k {
		in, out := x.Data[row*k:][:k], y.Data[row*n:][:n]
		if slices.ContainsFunc(in, math.IsNaN) { // as the zeros would spread it
			floats.AddConst(math.NaN(), out)
		}
		for _, e := range weight.entries {
			if out[e.row] += in[e.column] * e.value; p.options.Rounding != 0 {
				out[e.row] = p.accumulate(out[e.row])
			}
		}
	}
	return p.rounded(y)
}
