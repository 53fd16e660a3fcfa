package main

import (
	"fmt"
	"math"
	"math/big"
	"slices"
	"strings"

	"github.com/mmcloughlin/avo/operand"
)

const (
	logisticLimit = 1e4 // any size at which the logistic tail is 0 in both types
	tailCentre    = 4.0 // the Gaussian tail is a polynomial in (a - centre) / (a + centre)
)

func (e *emitter) mantissaBits() int     { return byType(e, 23, 52) }
func (e *emitter) exponentBias() float64 { return byType(e, 127.0, 1023.0) }

// expFloor is where exp's power of two gets the exponent field 0, which makes the result exactly 0.
func (e *emitter) expFloor() float64      { return -e.exponentBias() * math.Ln2 }
func (e *emitter) gaussianLimit() float64 { return math.Sqrt(-2 * e.expFloor()) }

func (e *emitter) expCoefficients() []float64  { return fitExp(byType(e, 6, 11)) }
func (e *emitter) tailCoefficients() []float64 { return fitTail(byType(e, 9, 23), e.gaussianLimit()) }

// singleCoefficients declares float32's polynomials in Go, for the portable kernels.
func singleCoefficients() string {
	single := &emitter{size: 4}
	array := func(values []float64) string { return strings.Replace(fmt.Sprintf("%#v", values), "[]", "[...]", 1) }
	return fmt.Sprintf("package kernel\n\nconst tailCentre = %v\n\nvar singleExpCoefficients = %s\n\nvar singleTailCoefficients = %s\n",
		tailCentre, array(single.expCoefficients()), array(single.tailCoefficients()))
}

// exp returns eˣ for x ≤ 0. Results too small for a normal number become 0.
func (e *emitter) exp(x value) value {
	x = e.max(e.constant(e.expFloor()), x)
	return e.reducedExp(x, func(n, ln2 value) value { return e.subProduct(x, n, ln2) })
}

// reducedExp returns 2ⁿ·eʳ with n = round(x / ln 2). rest must return x - n·ln2, and n·ln2 is exact.
func (e *emitter) reducedExp(x value, rest func(n, ln2 value) value) value {
	shifter := e.shifter()
	power := e.addProduct(e.widen(shifter, len(x)), x, e.constant(math.Log2E))
	n := e.sub(power, shifter)
	ln2, ln2Rest := splitLn2(byType(e, 16, 40))
	r := e.subProduct(rest(n, e.constant(ln2)), n, e.constant(ln2Rest))
	e.intoExponent(power)
	return e.mul(e.polynomial(r, e.expCoefficients()), power)
}

// shifter, added to a number, leaves the nearest integer n plus the exponent bias in the low bits of the mantissa.
func (e *emitter) shifter() value {
	return e.constant(math.Ldexp(1.5, e.mantissaBits()) + e.exponentBias())
}

// intoExponent turns such a sum into 2ⁿ, in place.
func (e *emitter) intoExponent(power value) value {
	for _, register := range power {
		byType(e, e.VPSLLD, e.VPSLLQ)(operand.U8(e.mantissaBits()), register, register)
	}
	return power
}

// polynomial evaluates coefficients, lowest power first.
func (e *emitter) polynomial(x value, coefficients []float64) value {
	last := len(coefficients) - 1
	sum := e.widen(e.constant(coefficients[last]), len(x))
	for i := last - 1; i >= 0; i-- {
		e.mulAdd(sum, x, e.constant(coefficients[i]))
	}
	return sum
}

// gaussianTail returns erfc(a/√2)/2.
func (e *emitter) gaussianTail(a value) (value, func() value) {
	// The exponent -a²/2 is reduced inside a fused multiply-add, so its rounding does not grow with a.
	half := e.mul(a, e.constant(-0.5))
	bell := e.reducedExp(e.mul(half, a), func(n, ln2 value) value {
		return e.into(half, e.VFMSUB213PS, e.VFMSUB213PD, a, e.mul(n, ln2))
	})
	centre := e.constant(tailCentre)
	inverse := e.div(e.constant(1), e.add(a, centre))
	ratio := e.polynomial(e.mul(e.sub(a, centre), inverse), e.tailCoefficients())
	return e.mul(e.mul(bell, inverse), ratio), func() value { return e.mul(bell, e.constant(1/math.Sqrt(2*math.Pi))) }
}

// logisticTail returns 1/(1 + eᵃ).
func (e *emitter) logisticTail(a value) (value, func() value) {
	small := e.exp(e.sub(e.constant(0), a))
	q := e.div(small, e.add(small, e.constant(1)))
	return q, func() value { return e.subProduct(e.widen(q, len(q)), q, q) }
}

// tanhTail returns (1 - tanh(√(2/π)·(a + 0.044715a³)))/2, which is the logistic tail of twice the argument.
func (e *emitter) tanhTail(a value) (value, func() value) {
	linear := math.Sqrt(8 / math.Pi)
	cubic := 0.044715 * linear
	q, density := e.logisticTail(e.mul(a, e.polynomial(e.mul(a, a), []float64{linear, cubic})))
	return q, func() value { return e.mul(density(), e.polynomial(e.mul(a, a), []float64{linear, 3 * cubic})) }
}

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
