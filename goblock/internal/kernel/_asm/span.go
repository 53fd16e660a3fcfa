package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// firstLanes returns a mask of the first count lanes, or of all of them if count is more.
func (e *emitter) firstLanes(count reg.Register) reg.Register {
	lanes, scratch := e.GP64(), e.GP64()
	e.MOVQ(operand.U32(e.lanes), lanes)
	e.CMPQ(count, lanes)
	e.CMOVQLT(count, lanes)
	if e.avx512() {
		mask := e.K()
		e.XORQ(scratch, scratch)
		e.BTSQ(lanes, scratch)
		e.DECQ(scratch)
		e.KMOVW(scratch.As32(), mask)
		return mask
	}
	mask := e.YMM()
	e.NEGQ(lanes)
	e.LEAQ(e.tableAt(e.lanes), scratch)
	e.VMOVUPS(e.at(scratch, lanes), mask)
	return mask
}

// withLanes emits body for the first count lanes. AVX2's masked store takes AMD's processors a dozen cycles, so there
// whole vectors get a body of their own, with no mask.
func (e *emitter) withLanes(count reg.Register, body func(mask reg.Register)) {
	if e.avx512() {
		body(e.firstLanes(count))
		return
	}
	partial, done := e.label("partial"), e.label("done")
	e.CMPQ(count, operand.U8(e.lanes))
	e.JL(partial)
	body(nil)
	e.JMP(done)
	e.place(partial)
	body(e.firstLanes(count))
	e.place(done)
}

// loadInto reads a vector. With a mask, it touches only those lanes' memory and zeroes the others.
func (e *emitter) loadInto(to reg.Register, from operand.Mem, mask reg.Register) {
	switch {
	case mask == nil:
		e.VMOVUPS(from, to)
	case e.avx512():
		byType(e, e.VMOVUPS_Z, e.VMOVUPD_Z)(from, mask, to)
	default:
		byType(e, e.VMASKMOVPS, e.VMASKMOVPD)(from, mask, to)
	}
}

func (e *emitter) storeFrom(from reg.Register, to operand.Mem, mask reg.Register) {
	switch {
	case mask == nil:
		e.VMOVUPS(from, to)
	case e.avx512():
		byType(e, e.VMOVUPS, e.VMOVUPD)(from, mask, to)
	default:
		byType(e, e.VMASKMOVPS, e.VMASKMOVPD)(from, mask, to)
	}
}

// remaining returns limit - index, for an int parameter limit.
func (e *emitter) remaining(limit string, index reg.Register) reg.Register {
	left := e.integer(limit)
	e.SUBQ(index, left)
	return left
}

// span is the run of columns that one turn of a loop covers.
type span struct {
	*emitter
	column  reg.Register
	vectors int
	mask    reg.Register // nil when all lanes are inside the row
}

// interleave is how many vectors go through a formula together.
func (e *emitter) interleave() int { return e.width / 16 }

// spans lists how many vectors a turn takes, for as long as the row has that many left. The last is masked.
func (e *emitter) spans() []int { return []int{e.interleave(), 1} }

// longSpans is for a long formula with at most five values alive. AVX2 then has room for a third vector.
func (e *emitter) longSpans() []int {
	if e.avx512() {
		return e.spans()
	}
	return []int{3, 2, 1}
}

// shortSpans is for a formula of one operation, which takes less time than a turn of the loop.
func (e *emitter) shortSpans() []int {
	if e.avx512() {
		return e.spans()
	}
	return []int{4, 2, 1}
}

// eachSpan walks the parameter cols: several whole vectors at a time, then one masked vector at a time.
func (e *emitter) eachSpan(body func(span)) { e.eachSpanOf(e.spans(), body) }

func (e *emitter) eachSpanOf(sizes []int, body func(span)) {
	column := e.GP64()
	e.XORQ(column, column)
	for _, vectors := range sizes {
		again, done := e.label("span"), e.label("done")
		s := span{emitter: e, column: column, vectors: vectors}
		e.place(again)
		left := e.remaining("cols", column)
		if vectors > 1 {
			e.CMPQ(left, operand.U8(vectors*e.lanes))
			e.JL(done)
		} else {
			e.JLE(done)
			s.mask = e.firstLanes(left)
		}
		body(s)
		e.ADDQ(operand.U8(vectors*e.lanes), column)
		e.JMP(again)
		e.place(done)
	}
}

// eachVector walks the parameter cols one vector at a time, and masks only the last.
func (e *emitter) eachVector(body func(span)) {
	e.eachStart("vector", "cols", func(column reg.Register) {
		e.withLanes(e.remaining("cols", column), func(mask reg.Register) { body(span{e, column, 1, mask}) })
	})
}

// eachStart walks the parameter limit in steps of one vector.
func (e *emitter) eachStart(label, limit string, body func(index reg.Register)) {
	index, again := e.GP64(), e.label(label)
	e.XORQ(index, index)
	e.place(again)
	body(index)
	e.ADDQ(operand.U8(e.lanes), index)
	e.CMPQ(index, e.argument(limit))
	e.JL(again)
}

func (s span) load(row reg.Register) value {
	v := s.newValue(s.vectors)
	for i := range v {
		s.loadInto(v[i], s.at(row, s.column).Offset(i*s.width), s.mask)
	}
	return v
}

func (s span) store(row reg.Register, v value) {
	for i := range v {
		s.storeFrom(v[i], s.at(row, s.column).Offset(i*s.width), s.mask)
	}
}

// inside zeroes the lanes of v that lie past the end of the row.
func (s span) inside(v value) value {
	switch {
	case s.mask == nil:
	case s.avx512():
		byType(s.emitter, s.VMOVAPS_Z, s.VMOVAPD_Z)(v[0], s.mask, v[0])
	default:
		s.VANDPS(s.mask, v[0], v[0])
	}
	return v
}

// eachRow walks the parameter rows, and hands body a pointer to the current row of each matrix.
func (e *emitter) eachRow(matrices []string, body func(rows []reg.Register)) {
	pointers := make([]reg.Register, len(matrices))
	for i, name := range matrices {
		pointers[i] = e.base(name)
	}
	e.repeat(e.argument("rows"), func() {
		body(pointers)
		for i, name := range matrices {
			e.advance(pointers[i], e.argument(name, "Stride"))
		}
	})
}
