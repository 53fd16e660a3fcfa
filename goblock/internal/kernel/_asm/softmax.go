package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// softmax emits one step of an online softmax down each column of scores.
func (e *emitter) softmax() {
	e.function("softmax", "(rows, cols int, scores, top, sum, fade Matrix[T])", func() {
		stride := e.stride("scores")
		if e.avx512() {
			e.eachSpan(func(s span) { s.addWeights(s.weighAcross(stride, s.raiseTop(stride))) })
			return
		}
		e.eachSpanOf(e.longSpans(), func(s span) { s.raiseTop(stride) })
		e.eachVector(func(s span) { s.addWeights(s.weighDown(stride, s.load(e.base("top")))) })
	})
}

// down emits body for each row of scores.
func (e *emitter) down(stride reg.Register, body func(row reg.Register)) {
	row := e.base("scores")
	e.repeat(e.argument("rows"), func() {
		body(row)
		e.ADDQ(stride, row)
	})
}

// raiseTop sets top and fade, and returns top.
func (s span) raiseTop(stride reg.Register) value {
	top := s.load(s.base("top"))
	s.down(stride, func(row reg.Register) { s.into(top, s.VMAXPS, s.VMAXPD, top, s.load(row)) })
	s.store(s.base("fade"), s.exp(s.sub(s.load(s.base("top")), top)))
	s.store(s.base("top"), top)
	return top
}

func (s span) addWeights(sum value) {
	s.store(s.base("sum"), s.addProduct(sum, s.load(s.base("sum")), s.load(s.base("fade"))))
}

// weighAcross turns scores into weights, a few vectors of a row at a time, and returns their sums.
func (s span) weighAcross(stride reg.Register, top value) value {
	sum := s.widen(s.constant(0), s.vectors)
	s.down(stride, func(row reg.Register) {
		weights := s.exp(s.sub(s.load(row), top))
		s.store(row, weights)
		s.addTo(sum, weights)
	})
	return sum
}

// weighDown is weighAcross for one vector of several rows at a time, which keeps both multipliers busy.
func (s span) weighDown(stride reg.Register, top value) value {
	sum, row, left, most := s.constant(0), s.base("scores"), s.integer("rows"), 6
	if s.mask != nil {
		most-- // the mask takes a register
	}
	for _, count := range []int{most, 1} {
		done := s.label("weighed")
		s.CMPQ(left, operand.U8(count))
		s.JL(done)
		again := s.loopStart()
		s.weighRows(count, row, stride, top, sum)
		s.SUBQ(operand.U8(count), left)
		s.CMPQ(left, operand.U8(count))
		s.JGE(again)
		s.place(done)
	}
	return sum
}

// weighRows takes count rows from row on, and leaves row after them. It works in powers of 2, which spares two
// multiplications and rounds the exponent once more, by as much as taking top from it does.
func (s span) weighRows(count int, row, stride reg.Register, top, sum value) {
	first := s.GP64()
	s.MOVQ(row, first)
	each := func(visit func(i int)) {
		s.MOVQ(first, row)
		for i := range count {
			visit(i)
			s.ADDQ(stride, row)
		}
	}
	var exponents value
	each(func(int) { exponents = append(exponents, s.sub(s.load(row), top)...) })
	exponents = s.mul(exponents, s.constant(math.Log2E))
	exponents = s.max(s.constant(-s.exponentBias()), exponents)

	// For want of registers, each whole power waits in its score's place.
	shifter := s.shifter()
	powers := s.add(exponents, shifter)
	each(func(i int) {
		fraction, power := exponents[i:i+1], powers[i:i+1]
		s.into(fraction, s.VSUBPS, s.VSUBPD, fraction, s.sub(power, shifter))
		s.store(row, s.intoExponent(power))
	})

	coefficients := s.expCoefficients()
	for i := range coefficients {
		coefficients[i] *= math.Pow(math.Ln2, float64(i))
	}
	series := s.polynomial(exponents, coefficients)
	each(func(i int) {
		weights := s.mul(series[i:i+1], s.load(row))
		s.store(row, weights)
		s.addTo(sum, weights)
	})
}
