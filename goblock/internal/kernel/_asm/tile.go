package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// tileRows is the height of a full register tile: with 4 vectors (AVX2: 2) its sums fill three
// quarters of the registers.
const tileRows = 6

// tileVectors is the width of the widest tile of that height. Low tiles are wider on AVX2, so that
// a single row still streams a whole panel of weights in order.
func (e *emitter) tileVectors(rows int) int {
	switch {
	case e.avx512() || rows == 2:
		return 4
	case rows == 1:
		return 8
	default:
		return 2
	}
}

// tileState is what every shape of tile starts from.
type tileState struct {
	column, upperA, lowerA, aStride, aStep, b, bStride, ahead, aheadStep reg.Register
	c, add                                                               operand.Mem // rows at the top of the tile

	widen widener // nil unless b is in 16 bits
}

// tile emits c = a·b + add as a walk over register tiles, with code for each shape of tile.
func (e *emitter) tile() {
	const signature = "(rows, cols, depth int, c, a Matrix[T], aStep int, b, add, ahead Matrix[T])"
	e.function("tile", signature, func() { e.walkTiles(nil) })
}

func (e *emitter) walkTiles(widen widener) {
	row, a := e.GP64(), e.base("a")
	t := tileState{
		column: e.GP64(), upperA: e.GP64(), lowerA: e.GP64(), b: e.GP64(),
		aStride: e.stride("a"), aStep: e.inBytes(e.argument("aStep")), bStride: e.stride("b"),
		ahead: e.base("ahead"), aheadStep: e.stride("ahead"),
		c: e.AllocLocal(8), add: e.AllocLocal(8), widen: widen,
	}
	nextRows, nextTile, tileDone := e.label("rows"), e.label("tile"), e.label("done")
	e.XORQ(row, row)

	e.place(nextRows)
	e.MOVQ(e.rowOf("c", row), t.c)
	e.MOVQ(e.rowOf("add", row), t.add)
	e.XORQ(t.column, t.column)

	e.place(nextTile)
	e.MOVQ(a, t.upperA)
	e.LEAQ(operand.Mem{Base: a, Index: t.aStride, Scale: 2}, t.lowerA)
	e.ADDQ(t.aStride, t.lowerA)
	e.LEAQ(operand.Mem{Base: e.base("b"), Index: t.column, Scale: uint8(e.weightSize(t))}, t.b)
	e.largest(tileRows, e.remaining("rows", row), 1, func(rows int) {
		e.largest(e.tileVectors(rows), e.remaining("cols", t.column), e.lanes, func(vectors int) {
			e.registerTile(t, rows, vectors)
			e.JMP(tileDone)
		})
	})

	e.place(tileDone)
	e.CMPQ(t.column, e.argument("cols"))
	e.JL(nextTile)
	height := e.GP64()
	e.IMUL3Q(operand.U8(tileRows), t.aStride, height)
	e.ADDQ(height, a)
	e.ADDQ(operand.U8(tileRows), row)
	e.CMPQ(row, e.argument("rows"))
	e.JL(nextRows)
}

// weightSize returns the bytes in an element of b.
func (e *emitter) weightSize(t tileState) int {
	if t.widen != nil {
		return 2
	}
	return e.size
}

// rowOf returns the address of one row of a Matrix parameter.
func (e *emitter) rowOf(matrix string, row reg.Register) reg.Register {
	address := e.stride(matrix)
	e.IMULQ(row, address)
	e.ADDQ(e.base(matrix), address)
	return address
}

// largest branches to body(n) for the largest n up to limit for which left reaches into the n-th unit.
// No body may fall through.
func (e *emitter) largest(limit int, left reg.Register, unit int, body func(n int)) {
	for n := limit; n > 1; n-- {
		smaller := e.label("smaller")
		e.CMPQ(left, operand.U8((n-1)*unit))
		e.JLE(smaller)
		body(n)
		e.place(smaller)
	}
	body(1)
}

// registers names count vector registers outright, where the allocator would have no room to spare.
func (e *emitter) registers(first, count int) value {
	spec := reg.S256
	if e.avx512() {
		spec = reg.S512
	}
	v := make(value, count)
	for i := range v {
		v[i] = reg.Vector.Lookup(reg.Index(first+i), spec)
	}
	return v
}

func (e *emitter) registerTile(t tileState, rows, vectors int) {
	sums := e.registers(0, rows*vectors)
	scalar := e.registers(len(sums), 1)
	weights := e.registers(len(sums)+1, vectors)
	for _, sum := range sums {
		e.VXORPS(sum, sum, sum)
	}
	var further, wide reg.Register
	if t.widen != nil && rows == 1 {
		further = e.base("further")
	}
	if t.widen != nil && rows == tileRows {
		wide = e.base("wide")
		e.LEAQ(e.at(wide, t.column), wide)
	}
	e.repeat(e.argument("depth"), func() {
		for v := 0; rows > 1 && v < vectors; v++ { // a single row uses each weight once, as it comes from memory
			if from := e.weight(t, v, weights[v]); t.widen == nil {
				e.VMOVUPS(from, weights[v])
			} else if wide != nil {
				e.VMOVUPS(from, operand.Mem{Base: wide, Disp: v * e.width})
			}
		}
		e.PREFETCHT1(operand.Mem{Base: t.ahead})
		if further != nil {
			e.PREFETCHT1(operand.Mem{Base: further})
			e.advance(further, e.argument("further", "Stride"))
		}
		for r := range rows {
			element := operand.Mem{Base: []reg.Register{t.upperA, t.lowerA}[r/3]}
			if r%3 > 0 {
				element = element.Idx(t.aStride, uint8(r%3))
			}
			e.broadcastInto(element, scalar[0])
			for v := range vectors {
				var b operand.Op = weights[v]
				if rows == 1 {
					b = e.weight(t, v, weights[0])
				}
				byType(e, e.VFMADD231PS, e.VFMADD231PD)(b, scalar[0], sums[r*vectors+v])
			}
		}
		e.ADDQ(t.aStep, t.upperA)
		if rows > 3 {
			e.ADDQ(t.aStep, t.lowerA)
		}
		e.ADDQ(t.bStride, t.b)
		e.ADDQ(t.aheadStep, t.ahead)
		if wide != nil {
			e.ADDQ(operand.U32(panelBytes), wide)
		}
	})
	e.finishTile(t, sums, scalar, vectors)
}

// weight returns vector v of b's present row: its address, or else the register into which it was widened.
func (e *emitter) weight(t tileState, v int, into reg.Register) operand.Op {
	address := operand.Mem{Base: t.b, Disp: v * e.lanes * e.weightSize(t)}
	if t.widen == nil {
		return address
	}
	t.widen(address, into)
	return into
}

// finishTile adds the addend, if there is one, and stores the sums. Only the last vector can be partial.
func (e *emitter) finishTile(t tileState, sums, scratch value, vectors int) {
	left := e.remaining("cols", t.column)
	e.SUBQ(operand.U8((vectors-1)*e.lanes), left)
	masks := make([]reg.Register, vectors)
	masks[vectors-1] = e.firstLanes(left)

	each := func(matrix string, top operand.Mem, visit func(sum value, at operand.Mem, mask reg.Register)) {
		row, stride := e.GP64(), e.stride(matrix)
		e.MOVQ(top, row)
		e.LEAQ(e.at(row, t.column), row)
		for i := range sums {
			v := i % vectors
			if v == 0 && i > 0 {
				e.ADDQ(stride, row)
			}
			visit(sums[i:i+1], operand.Mem{Base: row, Disp: v * e.width}, masks[v])
		}
	}
	store, addend := e.label("store"), e.base("add")
	e.TESTQ(addend, addend)
	e.JZ(store)
	each("add", t.add, func(sum value, at operand.Mem, mask reg.Register) {
		e.loadInto(scratch[0], at, mask)
		e.addTo(sum, scratch)
	})
	e.place(store)
	each("c", t.c, func(sum value, at operand.Mem, mask reg.Register) { e.storeFrom(sum[0], at, mask) })
	e.ADDQ(operand.U8(vectors*e.lanes), t.column)
}

// peak emits a loop of independent multiply-adds that never touches memory.
func (e *emitter) peak() {
	const chains = 12
	e.function("peak", "(turns int) (flops int)", func() {
		sums, factor := e.widen(e.constant(0), chains), e.constant(1.0/1024)
		e.repeat(e.argument("turns"), func() { e.addProduct(sums, factor, factor) })
		flops := e.GP64()
		e.IMUL3Q(operand.U32(2*chains*e.lanes), e.integer("turns"), flops)
		e.Store(flops, e.ReturnIndex(0))
	})
}
