package main

import (
	"github.com/mmcloughlin/avo/reg"
)

// operands loads the inputs of a kernel.Map, when the formula has come to need them.
type operands struct{ a, b, c, s func() value }

// elementwise emits a kernel.Map that stores formula's value in dst.
func (e *emitter) elementwise(field string, formula func(operands) value) {
	e.elementwiseIn(e.spans(), field, formula)
}

func (e *emitter) elementwiseIn(sizes []int, field string, formula func(operands) value) {
	e.function(field, "(rows, cols int, dst, a, b, c Matrix[T], s T)", func() {
		e.eachRow([]string{"dst", "a", "b", "c"}, func(rows []reg.Register) {
			e.eachSpanOf(sizes, func(s span) {
				s.store(rows[0], formula(operands{
					a: func() value { return s.load(rows[1]) },
					b: func() value { return s.load(rows[2]) },
					c: func() value { return s.load(rows[3]) },
					s: func() value { return e.broadcast(e.argument("s")) },
				}))
			})
		})
	})
}

func (e *emitter) arithmetic() {
	e.elementwiseIn(e.shortSpans(), "Scale", func(in operands) value { return e.mul(in.a(), in.s()) })
	e.elementwiseIn(e.shortSpans(), "Add", func(in operands) value { return e.add(in.a(), in.b()) })
	e.elementwiseIn(e.shortSpans(), "Mul", func(in operands) value { return e.mul(in.a(), in.b()) })
	e.elementwiseIn(e.shortSpans(), "Div", func(in operands) value { return e.div(in.a(), in.b()) })
	e.elementwise("MulAdd", func(in operands) value { return e.mulAdd(in.a(), in.b(), in.c()) })
	e.elementwise("MulDiff", func(in operands) value { return e.mul(in.a(), e.sub(in.b(), in.c())) })
	e.elementwise("ExpLess", func(in operands) value { return e.exp(e.sub(in.a(), in.s())) })
	e.elementwise("Weight", func(in operands) value { return e.div(e.exp(e.sub(in.a(), in.b())), in.c()) })
}

// adam emits one optimiser step. The factors are kernel.AdamFactors.
func (e *emitter) adam() {
	const signature = "(rows, cols int, weight, grad, mean, square Matrix[T], " +
		"coupled, kept, meanRate, beta2, squareRate, unbias, eps, rate T)"
	factor := func(name string) value { return e.broadcast(e.argument(name)) }
	e.function("adam", signature, func() {
		e.eachRow([]string{"weight", "grad", "mean", "square"}, func(rows []reg.Register) {
			e.eachSpan(func(s span) {
				weight, mean := s.load(rows[0]), s.load(rows[2])
				grad := e.addProduct(s.load(rows[1]), weight, factor("coupled"))
				s.store(rows[2], e.addProduct(mean, e.sub(grad, mean), factor("meanRate")))
				square := e.mul(s.load(rows[3]), factor("beta2"))
				s.store(rows[3], e.addProduct(square, e.mul(grad, factor("squareRate")), grad))
				step := e.div(mean, e.mulAdd(e.sqrt(square), factor("unbias"), factor("eps")))
				s.store(rows[0], e.subProduct(e.mul(weight, factor("kept")), step, factor("rate")))
			})
		})
	})
}

func (e *emitter) activations() {
	e.elementwise("ReLU", func(in operands) value { return e.max(e.constant(0), in.a()) })
	e.elementwise("ReLUBackward", func(in operands) value { return e.ifPositive(in.a(), in.b(), e.constant(0)) })
	e.gated("GELU", e.gaussianLimit(), e.gaussianTail)
	e.gated("GELUTanh", logisticLimit, e.tanhTail)
	e.gated("SiLU", logisticLimit, e.logisticTail)
}

// gated emits x·F(x) and its backward, for a distribution F that is symmetric about 0. Written with
// the tail Q(|x|) = F(-|x|), as max(x, 0) - |x|·Q, nothing cancels. The tail is 0 from limit on.
func (e *emitter) gated(name string, limit float64, tail func(size value) (q value, density func() value)) {
	size := func(x value) value { return e.min(e.constant(limit), e.abs(x)) }
	e.elementwiseIn(e.longSpans(), name, func(in operands) value {
		a := size(in.a())
		q, _ := tail(a)
		return e.subProduct(e.max(e.constant(0), in.a()), a, q)
	})
	e.elementwise(name+"Backward", func(in operands) value {
		a := size(in.a())
		q, density := tail(a)
		slope := e.subProduct(q, a, density())
		return e.mul(e.ifPositive(in.a(), e.sub(e.constant(1), slope), slope), in.b())
	})
}
