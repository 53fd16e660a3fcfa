package main

import (
	"fmt"
	"math"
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
