package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

// portableTile works in tiles of 3 × 2. Go keeps every product of a step in a register beside the
// sums, so a larger tile spills on x86-64 and runs at half the speed.
func portableTile[T tensor.Float](rows, cols, depth int, c, a Matrix[T], aStep int, b, add, _ Matrix[T]) {
	for row := 0; row < rows; row += 3 {
		height := min(3, rows-row) // rows past the end repeat the last one
		first, second, third := a.At(row, 0).Data, a.At(row+min(1, height-1), 0).Data, a.At(row+height-1, 0).Data
		for col := 0; col < cols; col += 2 {
			sums := threeByTwo(depth, first, second, third, aStep, b.At(0, col))
			for i := range height {
				storeSums(sums[i][:min(2, cols-col)], c, add, row+i, col)
			}
		}
	}
}

func threeByTwo[T tensor.Float](depth int, x, y, z []T, step int, b Matrix[T]) [3][2]T {
	var x0, x1, y0, y1, z0, z1 T
	end := (depth-1)*step + 1
	x, y, z = x[:end], y[:end], z[:end] // one bounds check then serves all three
	for i, j := 0, 1; depth > 0; i, j, depth = i+step, j+b.Stride, depth-1 {
		w1, w0 := b.Data[j], b.Data[j-1]
		x0, x1 = x0+x[i]*w0, x1+x[i]*w1
		y0, y1 = y0+y[i]*w0, y1+y[i]*w1
		z0, z1 = z0+z[i]*w0, z1+z[i]*w1
	}
	return [3][2]T{{x0, x1}, {y0, y1}, {z0, z1}}
}

// storeSums writes sums, plus the addend if there is one, to c from (row, col) on.
func storeSums[T tensor.Float](sums []T, c, add Matrix[T], row, col int) {
	out := c.Data[row*c.Stride+col:][:len(sums)]
	for i, sum := range sums {
		if add.Data != nil {
			sum += add.Data[row*add.Stride+col+i]
		}
		out[i] = sum
	}
}
