package main

import (
	"math"
	"math/big"
	"slices"
)

// precision is enough bits for the Gaussian tail's series, in which about 1,030 cancel.
const precision = 1400

func number(x float64) *big.Float        { return new(big.Float).SetPrec(precision).SetFloat64(x) }
func plus(a, b *big.Float) *big.Float    { return number(0).Add(a, b) }
func minus(a, b *big.Float) *big.Float   { return number(0).Sub(a, b) }
func times(a, b *big.Float) *big.Float   { return number(0).Mul(a, b) }
func divided(a, b *big.Float) *big.Float { return number(0).Quo(a, b) }

func rounded(x *big.Float) float64 {
	f, _ := x.Float64()
	return f
}

// series sums the terms that start at first, each being the one before times x·ratio(n).
func series(first, x *big.Float, ratio func(n float64) (numerator, denominator float64)) *big.Float {
	sum := number(0)
	for term, n := first, 1.0; term.Sign() != 0 && term.MantExp(nil) > -precision; n++ {
		sum = plus(sum, term)
		numerator, denominator := ratio(n)
		term = divided(times(times(term, x), number(numerator)), number(denominator))
	}
	return sum
}

// splitLn2 returns ln 2 cut to a number of bits, and what is left of it.
func splitLn2(bits int) (high, low float64) {
	ln2 := series(number(0.5), number(0.5), func(n float64) (float64, float64) { return n, n + 1 })
	high = math.Ldexp(math.Floor(math.Ldexp(math.Ln2, bits)), -bits)
	return high, rounded(minus(ln2, number(high)))
}

// fitExp approximates eʳ for |r| ≤ ln(2)/2, and is exactly 1 at 0.
func fitExp(degree int) []float64 {
	rest := interpolate(degree-1, -math.Ln2/2, math.Ln2/2, func(r *big.Float) *big.Float {
		return series(number(1), r, func(n float64) (float64, float64) { return 1, n + 1 }) // (eʳ - 1)/r
	})
	return append([]float64{1}, rest...)
}

// fitTail approximates (a + centre)·exp(a²/2)·erfc(a/√2)/2 for 0 ≤ a ≤ limit,
// in powers of u = (a - centre)/(a + centre).
func fitTail(degree int, limit float64) []float64 {
	one, centre := number(1), number(tailCentre)
	twoPi := series(number(4), one, func(n float64) (float64, float64) { return n, 2*n + 1 })
	return interpolate(degree, -1, (limit-tailCentre)/(limit+tailCentre), func(u *big.Float) *big.Float {
		a := divided(times(centre, plus(one, u)), minus(one, u))
		square := times(a, a)
		whole := series(number(0.5), square, func(n float64) (float64, float64) { return 1, 2 * n })
		body := series(a, square, func(n float64) (float64, float64) { return 1, 2*n + 1 })
		return times(plus(a, centre), minus(whole, divided(body, number(0).Sqrt(twoPi))))
	})
}

// interpolate returns the polynomial through f at the Chebyshev nodes of [low, high], lowest power first.
func interpolate(degree int, low, high float64, f func(*big.Float) *big.Float) []float64 {
	nodes, c := make([]*big.Float, degree+1), make([]*big.Float, degree+1)
	for i := range nodes {
		node := (low+high)/2 + (high-low)/2*math.Cos(math.Pi*(float64(i)+0.5)/float64(len(nodes)))
		nodes[i] = number(math.Round(node*(1<<20)) / (1 << 20)) // the same on every machine
		c[i] = f(nodes[i])
	}
	for order := 1; order <= degree; order++ { // Newton's divided differences
		for i := degree; i >= order; i-- {
			c[i] = divided(minus(c[i], c[i-1]), minus(nodes[i], nodes[i-order]))
		}
	}
	for first, node := range slices.Backward(nodes) { // multiply Newton's form out
		for i := first; i < degree; i++ {
			c[i] = minus(c[i], times(node, c[i+1]))
		}
	}
	coefficients := make([]float64, len(c))
	for i := range c {
		coefficients[i] = rounded(c[i])
	}
	return coefficients
}
