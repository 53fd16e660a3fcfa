package main

import (
	"math"
	"math/bits"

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
	case e.avx512() || rows == 2 || rows == 3:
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
	c, addend                                                            operand.Mem // rows at the top of the tile

	widener widener // nil unless b is in 16 bits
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
		c: e.AllocLocal(8), addend: e.AllocLocal(8), widener: widen,
	}
	nextRows, nextTile, tileDone := e.label("rows"), e.label("tile"), e.label("done")
	e.XORQ(row, row)
	if !e.avx512() {
		e.SHRQ(operand.U8(2), t.aheadStep) // for each of the four lines in a panel's row
	}

	e.place(nextRows)
	e.MOVQ(e.rowOf("c", row), t.c)
	e.MOVQ(e.rowOf("add", row), t.addend)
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
	if t.widener != nil {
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

// tile is one shape of register tile.
type tile struct {
	*emitter
	tileState
	rows, vectors         int
	sums, scalar, weights value
	further, wide         reg.Register // nil unless the tile has a use for them
}

func (e *emitter) registerTile(state tileState, rows, vectors int) {
	scalars, weights := 1, vectors
	if !e.avx512() && rows == 3 { // the registers that are left hold its elements of a, and not its weights
		scalars, weights = rows, 1
	}
	t := tile{
		emitter: e, tileState: state, rows: rows, vectors: vectors, sums: e.registers(0, rows*vectors),
		scalar: e.registers(rows*vectors, scalars), weights: e.registers(rows*vectors+scalars, weights),
	}
	unrolls := !e.avx512() && t.widener == nil && rows > 1 && vectors == e.tileVectors(rows)
	if !unrolls {
		t.clearSums()
	}
	if t.widener != nil && rows == 1 {
		t.further = e.base("further")
	}
	if t.widener != nil && rows == tileRows {
		t.wide = e.base("wide")
		e.LEAQ(e.at(t.wide, t.column), t.wide)
	}
	if unrolls {
		t.unrolledSteps()
	} else {
		t.singleSteps(e.argument("depth"))
	}
	t.finish()
}

// clearSums starts the sums at zero. On AVX2 that is -0, to which a first product adds exactly itself, as in unrolledSteps.
func (t tile) clearSums() {
	for _, sum := range t.sums {
		if t.avx512() {
			t.VXORPS(sum, sum, sum)
		} else {
			t.broadcastInto(t.constantAt(math.Copysign(0, -1)), sum)
		}
	}
}

// step emits the multiply-adds for one k. b's row is offset bytes on, and element gives a's for each row.
func (t tile) step(offset int, element func(row int) operand.Mem) {
	t.stepBy(byType(t.emitter, t.VFMADD231PS, t.VFMADD231PD), offset, element)
}

func (t tile) stepBy(multiply instruction, offset int, element func(row int) operand.Mem) {
	if len(t.scalar) > 1 {
		t.PREFETCHT1(operand.Mem{Base: t.ahead})
		for r, scalar := range t.scalar {
			t.broadcastInto(element(r), scalar)
		}
		for v := range t.vectors {
			t.loadWeights(offset, v, t.weights[0])
			for r, scalar := range t.scalar {
				multiply(t.weights[0], scalar, t.sums[r*t.vectors+v])
			}
		}
		return
	}
	for v := 0; t.rows > 1 && v < t.vectors; v++ { // a single row uses each weight once, as it comes from memory
		t.loadWeights(offset, v, t.weights[v])
	}
	t.PREFETCHT1(operand.Mem{Base: t.ahead})
	if t.further != nil {
		t.PREFETCHT1(operand.Mem{Base: t.further})
		t.advance(t.further, t.argument("further", "Stride"))
	}
	for r := range t.rows {
		t.broadcastInto(element(r), t.scalar[0])
		for v := range t.vectors {
			var b operand.Op = t.weights[v]
			if t.rows == 1 {
				b = t.weight(offset, v, t.weights[0])
			}
			multiply(b, t.scalar[0], t.sums[r*t.vectors+v])
		}
	}
}

func (t tile) loadWeights(offset, v int, into reg.Register) {
	if from := t.weight(offset, v, into); t.widener == nil {
		t.VMOVUPS(from, into)
	} else if t.wide != nil {
		t.VMOVUPS(from, operand.Mem{Base: t.wide, Disp: v * t.width})
	}
}

// line addresses the n-th of up to six lines of a that lie stride apart. lowerA must be at the fourth.
func (t tile) line(n int, stride reg.Register) operand.Mem {
	address := operand.Mem{Base: []reg.Register{t.upperA, t.lowerA}[n/3]}
	if n%3 > 0 {
		return address.Idx(stride, uint8(n%3))
	}
	return address
}

// moveAhead moves the prefetch on by one step. An AVX2 tile takes only its share, by its part of the panel's width.
func (t tile) moveAhead() {
	if t.avx512() {
		t.ADDQ(t.aheadStep, t.ahead)
		return
	}
	lines := 1 << bits.Len(uint(t.vectors-1)/2)
	t.LEAQ(operand.Mem{Base: t.ahead, Index: t.aheadStep, Scale: uint8(lines)}, t.ahead)
}

// singleSteps emits the loop that takes any strides.
func (t tile) singleSteps(count operand.Op) {
	t.repeat(count, func() {
		t.step(0, func(row int) operand.Mem { return t.line(row, t.aStride) })
		t.ADDQ(t.aStep, t.upperA)
		if t.rows > 3 {
			t.ADDQ(t.aStep, t.lowerA)
		}
		t.ADDQ(t.bStride, t.b)
		t.moveAhead()
		if t.wide != nil {
			t.ADDQ(operand.U32(panelBytes), t.wide)
		}
	})
}

// unrolledSteps takes four steps a turn where b is a panel and a is dense along k or across the rows. A step of AVX2 is
// so short that moving three pointers in each costs it a twentieth. The order of the sums is the same.
func (t tile) unrolledSteps() {
	const steps, lead, lineBytes = 4, 8, 64
	left, across, singly, rest, done := t.integer("depth"), t.label("across"), t.label("singly"), t.label("rest"), t.label("summed")
	turns := func(element func(row, k int) operand.Mem, moveA func(pointer reg.Register)) {
		// The first step only multiplies. Zen can store the last tile's sums beside that, and not beside a multiply-add.
		started := t.label("started")
		t.stepBy(byType(t.emitter, t.VMULPS, t.VMULPD), 0, func(row int) operand.Mem { return element(row, 0) })
		t.JMP(started)
		again := t.loopStart()
		for k := range steps {
			if t.step(k*panelBytes, func(row int) operand.Mem { return element(row, k) }); k == 0 {
				t.place(started)
			}
			t.moveAhead()
			for offset := 0; offset < t.vectors*t.width; offset += lineBytes { // b comes from the second-level cache
				t.PREFETCHT0(operand.Mem{Base: t.b, Disp: (k+lead)*panelBytes + offset})
			}
		}
		moveA(t.upperA)
		moveA(t.lowerA)
		t.ADDQ(operand.U32(steps*panelBytes), t.b)
		t.SUBQ(operand.U8(steps), left)
		t.CMPQ(left, operand.U8(steps))
		t.JGE(again)
	}
	t.CMPQ(left, operand.U8(steps))
	t.JL(singly)
	t.CMPQ(t.bStride, operand.U32(panelBytes))
	t.JNE(singly)
	t.CMPQ(t.aStep, operand.U8(t.size))
	t.JNE(across)
	turns(func(row, k int) operand.Mem { return t.line(row, t.aStride).Offset(k * t.size) },
		func(pointer reg.Register) { t.ADDQ(operand.U8(steps*t.size), pointer) })
	t.JMP(rest)

	t.place(singly)
	t.clearSums()
	t.JMP(rest)

	t.place(across)
	t.CMPQ(t.aStride, operand.U8(t.size))
	t.JNE(singly)
	t.threeOn(t.aStep)
	turns(func(row, k int) operand.Mem { return t.line(k, t.aStep).Offset(row * t.size) },
		func(pointer reg.Register) { t.LEAQ(operand.Mem{Base: pointer, Index: t.aStep, Scale: steps}, pointer) })
	t.threeOn(t.aStride)

	t.place(rest)
	t.TESTQ(left, left)
	t.JZ(done)
	t.singleSteps(left)
	t.place(done)
}

// threeOn sets lowerA three strides past upperA.
func (t tile) threeOn(stride reg.Register) {
	t.LEAQ(operand.Mem{Base: t.upperA, Index: stride, Scale: 2}, t.lowerA)
	t.ADDQ(stride, t.lowerA)
}

// weight returns vector v of a row of b: its address, or else the register into which it was widened.
func (t tile) weight(offset, v int, into reg.Register) operand.Op {
	address := operand.Mem{Base: t.b, Disp: offset + v*t.lanes*t.weightSize(t.tileState)}
	if t.widener == nil {
		return address
	}
	t.widener(address, into)
	return into
}

// finish adds the addend, if there is one, and stores the sums. Only the last vector can be partial.
func (t tile) finish() {
	left := t.remaining("cols", t.column)
	t.SUBQ(operand.U8((t.vectors-1)*t.lanes), left)
	t.withLanes(left, t.storeSums)
	t.ADDQ(operand.U8(t.vectors*t.lanes), t.column)
}

func (t tile) storeSums(lastMask reg.Register) {
	masks := make([]reg.Register, t.vectors)
	masks[t.vectors-1] = lastMask
	each := func(matrix string, top operand.Mem, visit func(sum value, at operand.Mem, mask reg.Register)) {
		row, stride := t.GP64(), t.stride(matrix)
		t.MOVQ(top, row)
		t.LEAQ(t.at(row, t.column), row)
		for i := range t.sums {
			v := i % t.vectors
			if v == 0 && i > 0 {
				t.ADDQ(stride, row)
			}
			visit(t.sums[i:i+1], operand.Mem{Base: row, Disp: v * t.width}, masks[v])
		}
	}
	store, addend := t.label("store"), t.base("add")
	t.TESTQ(addend, addend)
	t.JZ(store)
	each("add", t.addend, func(sum value, at operand.Mem, mask reg.Register) {
		t.loadInto(t.scalar[0], at, mask)
		t.addTo(sum, t.scalar[:1])
	})
	t.place(store)
	each("c", t.c, func(sum value, at operand.Mem, mask reg.Register) { t.storeFrom(sum[0], at, mask) })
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

// panelBytes is a row of a panel, once widened.
const panelBytes = 256

// widener loads a vector of float32 from half as many bytes.
type widener func(from operand.Mem, to reg.Register)

// halfTiles emits the tile for each 16-bit format of weights. Every processor with AVX2 and FMA has F16C.
func (e *emitter) halfTiles() {
	const signature = "(rows, cols, depth int, c, a Matrix[T], aStep int, b, add, ahead, further, wide Matrix[T])"
	e.function("float16Tile", signature, func() {
		e.walkTiles(func(from operand.Mem, to reg.Register) { e.VCVTPH2PS(from, to) })
	})
	e.function("bfloat16Tile", signature, func() {
		e.walkTiles(func(from operand.Mem, to reg.Register) {
			e.VPMOVZXWD(from, to)
			e.VPSLLD(operand.U8(16), to, to)
		})
	})
}
