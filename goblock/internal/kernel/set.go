// Package kernel does goblock's arithmetic: vector routines for each kind of processor, and the
// portable code that packs, tiles and shares the work between threads.
//
// Assembly checks no bounds, so callers check shapes. Every sum runs in an order that depends only
// on the sizes of the weights, so a result never depends on the thread count.
package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

// Map is an elementwise formula over rows × cols elements, both at least 1. It ignores the
// operands that it has no use for, and dst may be one of the inputs.
type Map[T tensor.Float] func(rows, cols int, dst, a, b, c Matrix[T], s T)

// Set holds the routines for one kind of processor. portable.go says what each computes.
type Set[T tensor.Float] struct {
	Name string

	Scale, Add, Mul, Div, MulAdd, MulDiff, ExpLess, Weight Map[T]

	// Each backward multiplies the gradient b by the slope at the input a.
	ReLU, GELU, GELUTanh, SiLU                                 Map[T]
	ReLUBackward, GELUBackward, GELUTanhBackward, SiLUBackward Map[T]

	// tile sets c = a·b + add. Element (i, k) of a is at i·Stride + k·aStep, and add may be absent.
	// The rows of b must be readable up to a multiple of 64 bytes. Meanwhile it prefetches from
	// ahead, moving on by ahead.Stride for each step of k across a whole panel.
	tile func(rows, cols, depth int, c, a Matrix[T], aStep int, b, add, ahead Matrix[T])
	// sweeps is how many of the x86 sets' tallest tiles lie side by side in a panel. Each prefetches a line a step.
	sweeps int
	// shallow cuts long sums well below maxDepth, for processors whose second-level cache may be as small as 512 KB.
	shallow bool
	// Only the x86 sets for float32 have these. The others widen a panel first.
	float16Tile, bfloat16Tile halfTile[T]

	transpose    func(rows, cols int, dst, src Matrix[T])
	softmax      func(rows, cols int, scores, top, sum, fade Matrix[T])
	norm         func(rows, cols int, dst, x, gain, bias Matrix[T], eps, centre, share T)
	normBackward func(rows, cols int, dx, x, dy, gain, dGain, dBias Matrix[T], eps, centre, share T)
	adam         func(rows, cols int, weight, grad, mean, square Matrix[T],
		coupled, kept, meanRate, beta2, squareRate, unbias, eps, rate T)

	// peak spins on multiply-adds alone. Only the x86 sets have it.
	peak func(turns int) (flops int)
}

// Exp sets dst to exp(x - top), where no x is above top.
func (s *Set[T]) Exp(dst, x []T, top T) {
	s.ExpLess(1, len(x), Repeated(dst), Repeated(x), Matrix[T]{}, Matrix[T]{}, top)
}

var singleSets, doubleSets = func() ([]*Set[float32], []*Set[float64]) {
	single, double := vectorSets()
	return append(single, portable[float32]()), append(double, portable[float64]())
}()

// Sets returns the sets that this processor can run, fastest first. They must not be changed.
func Sets[T tensor.Float]() []*Set[T] {
	if sets, ok := any(&singleSets).(*[]*Set[T]); ok {
		return *sets
	}
	return *any(&doubleSets).(*[]*Set[T])
}
