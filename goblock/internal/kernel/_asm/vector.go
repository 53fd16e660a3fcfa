package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// value is a few vector registers that go through the same steps side by side, which hides the
// latency of a long formula. A value of one register is broadcast against a wider one.
type value []reg.Register

func (v value) at(i int) reg.Register { return v[i%len(v)] }

type instruction func(...operand.Op)

func (e *emitter) newValue(count int) value {
	v := make(value, count)
	for i := range v {
		if v[i] = e.YMM(); e.avx512() {
			v[i] = e.ZMM()
		}
	}
	return v
}

func (e *emitter) broadcastInto(from operand.Op, to reg.Register) {
	byType(e, e.VBROADCASTSS, e.VBROADCASTSD)(from, to)
}

func (e *emitter) broadcast(from operand.Op) value {
	v := e.newValue(1)
	e.broadcastInto(from, v[0])
	return v
}

func (e *emitter) constant(x float64) value { return e.broadcast(e.constantAt(x)) }

// widen copies v into count new registers.
func (e *emitter) widen(v value, count int) value {
	wide := e.newValue(count)
	for i := range wide {
		e.VMOVAPS(v.at(i), wide[i])
	}
	return wide
}

// into emits dst = a op b, and returns dst.
func (e *emitter) into(dst value, single, double instruction, a, b value) value {
	for i := range dst {
		byType(e, single, double)(b.at(i), a.at(i), dst[i])
	}
	return dst
}

func (e *emitter) binary(single, double instruction, a, b value) value {
	return e.into(e.newValue(max(len(a), len(b))), single, double, a, b)
}

func (e *emitter) add(a, b value) value { return e.binary(e.VADDPS, e.VADDPD, a, b) }
func (e *emitter) sub(a, b value) value { return e.binary(e.VSUBPS, e.VSUBPD, a, b) }
func (e *emitter) mul(a, b value) value { return e.binary(e.VMULPS, e.VMULPD, a, b) }
func (e *emitter) div(a, b value) value { return e.binary(e.VDIVPS, e.VDIVPD, a, b) }

// max and min return b when either operand is NaN.
func (e *emitter) max(a, b value) value { return e.binary(e.VMAXPS, e.VMAXPD, a, b) }
func (e *emitter) min(a, b value) value { return e.binary(e.VMINPS, e.VMINPD, a, b) }

func (e *emitter) abs(a value) value {
	return e.binary(e.VANDNPS, e.VANDNPD, e.constant(math.Copysign(0, -1)), a)
}

func (e *emitter) sqrt(a value) value {
	root := e.newValue(len(a))
	for i := range a {
		byType(e, e.VSQRTPS, e.VSQRTPD)(a[i], root[i])
	}
	return root
}

// The next four overwrite their first operand.

func (e *emitter) addTo(sum, a value) value { return e.into(sum, e.VADDPS, e.VADDPD, sum, a) }

func (e *emitter) addProduct(sum, a, b value) value {
	return e.into(sum, e.VFMADD231PS, e.VFMADD231PD, a, b)
}

func (e *emitter) subProduct(sum, a, b value) value {
	return e.into(sum, e.VFNMADD231PS, e.VFNMADD231PD, a, b)
}

// mulAdd emits a = a·b + c.
func (e *emitter) mulAdd(a, b, c value) value { return e.into(a, e.VFMADD213PS, e.VFMADD213PD, b, c) }

// ifPositive picks yes in the lanes where x > 0 or is NaN, and no in the others.
func (e *emitter) ifPositive(x, yes, no value) value {
	const notLessOrEqual = operand.U8(0x16)
	compare, zero, picked := byType(e, e.VCMPPS, e.VCMPPD), e.constant(0), e.newValue(len(x))
	for i := range x {
		if e.avx512() {
			mask := e.K()
			compare(notLessOrEqual, zero[0], x[i], mask)
			byType(e, e.VBLENDMPS, e.VBLENDMPD)(yes.at(i), no.at(i), mask, picked[i])
		} else {
			compare(notLessOrEqual, zero[0], x[i], picked[i])
			byType(e, e.VBLENDVPS, e.VBLENDVPD)(picked[i], yes.at(i), no.at(i), picked[i])
		}
	}
	return picked
}

// total returns the sum of all lanes of all registers of v, in every lane.
func (e *emitter) total(v value) value {
	for len(v) > 1 {
		v = e.add(v[:len(v)/2], v[len(v)/2:])
	}
	const swapHalves, swapNeighbours = operand.U8(0x4e), operand.U8(0xb1)
	for distance := e.width / 2; distance >= e.size; distance /= 2 {
		other := e.newValue(1)
		switch {
		case distance == 32:
			e.VSHUFF64X2(swapHalves, v[0], v[0], other[0])
		case distance == 16 && e.avx512():
			e.VSHUFF64X2(swapNeighbours, v[0], v[0], other[0])
		case distance == 16:
			e.VPERM2F128(operand.U8(1), v[0], v[0], other[0])
		case distance == 8:
			e.VPERMILPS(swapHalves, v[0], other[0])
		default:
			e.VPERMILPS(swapNeighbours, v[0], other[0])
		}
		v = e.add(v, other)
	}
	return v
}
