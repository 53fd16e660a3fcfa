//go:build !purego

package kernel

import (
	"unsafe"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Each writes tileRows rows of 64 bytes to sums: the product of b and the rows of a at offsets.

//go:noescape
func neonFloat32Tile(sums, a unsafe.Pointer, offsets *[tileRows]int, aStep int, b unsafe.Pointer, bStride, depth int)

//go:noescape
func neonFloat64Tile(sums, a unsafe.Pointer, offsets *[tileRows]int, aStep int, b unsafe.Pointer, bStride, depth int)

func vectorSets() ([]*Set[float32], []*Set[float64]) {
	return []*Set[float32]{neon[float32]()}, []*Set[float64]{neon[float64]()}
}

func neon[T tensor.Float]() *Set[T] {
	set := portable[T]()
	set.Name, set.tile = "neon", neonTile[T]
	return set
}

func neonTile[T tensor.Float](rows, cols, depth int, c, a Matrix[T], aStep int, b, add, _ Matrix[T]) {
	width := lineWidth[T]()
	var sums [tileRows * 16]T
	for row := 0; row < rows; row += tileRows {
		var offsets [tileRows]int
		for i := range offsets {
			offsets[i] = min(row+i, rows-1) * a.Stride // rows past the end repeat the last one
		}
		for col := 0; col < cols; col += width {
			to, left, right := unsafe.Pointer(&sums), unsafe.Pointer(&a.Data[0]), unsafe.Pointer(&b.Data[col])
			if width == 16 {
				neonFloat32Tile(to, left, &offsets, aStep, right, b.Stride, depth)
			} else {
				neonFloat64Tile(to, left, &offsets, aStep, right, b.Stride, depth)
			}
			for i := range min(tileRows, rows-row) {
				storeSums(sums[i*width:][:min(width, cols-col)], c, add, row+i, col)
			}
		}
	}
}
