package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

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
