package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

// portableTile works in tiles of 2 × 4, whose sums fit the registers of any 64-bit processor.
func portableTile[T tensor.Float](rows, cols, depth int, c, a Matrix[T], aStep int, b, add, _ Matrix[T]) {
	for col := 0; col < cols; col += 4 {
		width := min(4, cols-col)
		for row := 0; row < rows; row += 2 {
			second := min(row+1, rows-1)
			upper, lower := twoByFour(depth, a.At(row, 0).Data, (second-row)*a.Stride, aStep, b.At(0, col))
			storeSums(upper[:width], c, add, row, col)
			if second > row {
				storeSums(lower[:width], c, add, second, col)
			}
		}
	}
}

func twoByFour[T tensor.Float](depth int, a []T, below, aStep int, b Matrix[T]) (upper, lower [4]T) {
	var u0, u1, u2, u3, l0, l1, l2, l3 T
	for i, j := 0, 0; depth > 0; i, j, depth = i+aStep, j+b.Stride, depth-1 {
		x, y, w := a[i], a[i+below], (*[4]T)(b.Data[j:j+4])
		u0, l0 = u0+x*w[0], l0+y*w[0]
		u1, l1 = u1+x*w[1], l1+y*w[1]
		u2, l2 = u2+x*w[2], l2+y*w[2]
		u3, l3 = u3+x*w[3], l3+y*w[3]
	}
	return [4]T{u0, u1, u2, u3}, [4]T{l0, l1, l2, l3}
}

// storeSums writes sums, plus the addend if there is one, to c from (row, col) on.
func storeSums[T tensor.Float](sums []T, c, add Matrix[T], row, col int) {
	if add.Data != nil {
		for i, value := range add.At(row, col).Data[:len(sums)] {
			sums[i] += value
		}
	}
	copy(c.At(row, col).Data, sums)
}
