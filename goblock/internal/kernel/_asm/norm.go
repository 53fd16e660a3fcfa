package main

import "github.com/mmcloughlin/avo/reg"

// rowMeans returns the means over one row of the two quantities that add accumulates.
func (e *emitter) rowMeans(add func(s span, first, second value)) (value, value) {
	first, second := e.widen(e.constant(0), e.interleave()), e.widen(e.constant(0), e.interleave())
	e.eachSpan(func(s span) { add(s, first[:s.vectors], second[:s.vectors]) })
	share := e.broadcast(e.argument("share"))
	return e.mul(e.total(first), share), e.mul(e.total(second), share)
}

// statistics measures a row, and returns a way to load it normalised and the factor that does so.
// The first mean is only a shift: the second pass finds what rounding left of it, so that a large
// mean costs no accuracy. The parameter centre is 1 to subtract the mean and 0 to keep it.
func (e *emitter) statistics(x reg.Register) (normalised func(span) value, factor value) {
	sum := e.widen(e.constant(0), e.interleave())
	e.eachSpan(func(s span) { e.addTo(sum[:s.vectors], s.load(x)) })
	shift := e.centred(e.mul(e.total(sum), e.broadcast(e.argument("share"))))

	rest, square := e.rowMeans(func(s span, sum, squares value) {
		d := s.inside(e.sub(s.load(x), shift))
		e.addTo(sum, d)
		e.addProduct(squares, d, d)
	})
	rest = e.centred(rest)
	variance := e.max(e.constant(0), e.subProduct(square, rest, rest))
	factor = e.div(e.constant(1), e.sqrt(e.add(variance, e.broadcast(e.argument("eps")))))
	return func(s span) value { return e.mul(e.sub(e.sub(s.load(x), shift), rest), factor) }, factor
}

func (e *emitter) centred(mean value) value { return e.mul(mean, e.broadcast(e.argument("centre"))) }

func (e *emitter) norm() {
	e.function("norm", "(rows, cols int, dst, x, gain, bias Matrix[T], eps, centre, share T)", func() {
		gain, bias := e.base("gain"), e.base("bias")
		e.eachRow([]string{"dst", "x"}, func(rows []reg.Register) {
			normalised, _ := e.statistics(rows[1])
			e.eachSpan(func(s span) { s.store(rows[0], e.mulAdd(normalised(s), s.load(gain), s.load(bias))) })
		})
	})
}

func (e *emitter) normBackward() {
	const signature = "(rows, cols int, dx, x, dy, gain, dGain, dBias Matrix[T], eps, centre, share T)"
	e.function("normBackward", signature, func() {
		gain, dGain, dBias := e.base("gain"), e.base("dGain"), e.base("dBias")
		e.eachRow([]string{"dx", "x", "dy"}, func(rows []reg.Register) {
			normalised, factor := e.statistics(rows[1])
			mean, slope := e.rowMeans(func(s span, sum, products value) {
				dy, y := s.load(rows[2]), s.inside(normalised(s))
				s.store(dBias, e.addTo(s.load(dBias), dy))
				s.store(dGain, e.addProduct(s.load(dGain), dy, y))
				g := e.mul(dy, s.load(gain))
				e.addTo(sum, g)
				e.addProduct(products, g, y)
			})
			mean = e.centred(mean)
			e.eachSpan(func(s span) {
				g := e.sub(e.mul(s.load(rows[2]), s.load(gain)), mean)
				s.store(rows[0], e.mul(e.subProduct(g, normalised(s), slope), factor))
			})
		})
	})
}
