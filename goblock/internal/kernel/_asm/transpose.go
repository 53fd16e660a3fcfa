package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// transpose emits dst = srcᵀ, in square blocks of one vector's width.
func (e *emitter) transpose() {
	e.function("transpose", "(rows, cols int, dst, src Matrix[T])", func() {
		var indices value
		if e.avx512() {
			indices = e.newValue(2)
			e.VMOVUPS(e.tableAt(0), indices[0])
			e.VMOVUPS(e.tableAt(e.lanes), indices[1])
		}
		e.eachStart("block", "rows", func(row reg.Register) {
			e.eachStart("block", "cols", func(column reg.Register) {
				rows, cols := e.remaining("rows", row), e.remaining("cols", column)
				block := e.widen(e.constant(0), e.lanes)
				e.eachLine("src", row, column, rows, cols, func(i int, at operand.Mem, mask reg.Register) {
					e.loadInto(block[i], at, mask)
				})
				// log2(lanes) perfect shuffles of the rows transpose the block.
				for step := 1; step < e.lanes; step *= 2 {
					var shuffled value
					for i := range e.lanes / 2 {
						shuffled = append(shuffled, e.zip(block[i], block[i+e.lanes/2], indices)...)
					}
					block = shuffled
				}
				e.eachLine("dst", column, row, cols, rows, func(i int, at operand.Mem, mask reg.Register) {
					e.storeFrom(block[i], at, mask)
				})
			})
		})
	})
}

// eachLine visits the rows of the block at (row, column), as far as the matrix has them.
func (e *emitter) eachLine(matrix string, row, column, rows, cols reg.Register, visit func(int, operand.Mem, reg.Register)) {
	e.withLanes(cols, func(mask reg.Register) {
		line, stride, done := e.rowOf(matrix, row), e.stride(matrix), e.label("done")
		for i := range e.lanes {
			if i > 0 {
				e.CMPQ(rows, operand.U8(i))
				e.JLE(done)
				e.ADDQ(stride, line)
			}
			visit(i, e.at(line, column), mask)
		}
		e.place(done)
	})
}

// zip interleaves the lanes of a and b into two registers, and may overwrite both.
func (e *emitter) zip(a, b reg.Register, indices value) value {
	if e.avx512() {
		zipped := append(e.widen(value{a}, 1), a)
		return e.into(zipped, e.VPERMT2PS, e.VPERMT2PD, indices, value{b})
	}
	low := e.binary(e.VUNPCKLPS, e.VUNPCKLPD, value{a}, value{b})
	high := e.binary(e.VUNPCKHPS, e.VUNPCKHPD, value{a}, value{b})
	e.VPERM2F128(operand.U8(0x20), high[0], low[0], a)
	e.VPERM2F128(operand.U8(0x31), high[0], low[0], b)
	return value{a, b}
}
