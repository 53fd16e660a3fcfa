// Package tolerance is the one place where thresholds are derived. A threshold is a fixed multiple
// of the reference's own rounding error on the very tensor that is being compared.
package tolerance

import (
	"math"
	"slices"
)

// Margin is how many times the reference's own error a correct implementation may be off by.
// Both sides round, in different orders, and the comparison takes the worst of many elements.
const Margin = 32

// smallestNormal is float32's. Kernels may flush anything below it to zero.
const smallestNormal = 0x1p-126

// Threshold returns the largest difference that rounding explains.
func Threshold(ownError float64) float64 { return Margin * ownError }

// OwnError returns the reference's rounding error on a tensor, in dtype.
//
// gap is the largest difference between the reference's float32 and float64 results. It can be small
// by luck, so it is raised to one float32 ulp of the largest value, and to the mean of nearbyGaps:
// the same measurement with the inputs moved by an ulp, which draws the roundings afresh.
func OwnError(dtype string, values []float64, gap float64, nearbyGaps ...float64) float64 {
	typical := 0.0
	for _, nearby := range nearbyGaps {
		typical += nearby / float64(len(nearbyGaps))
	}
	return Of(dtype).Rule(max(gap, typical, ulp32(Largest(values))))
}

// Gap returns the largest difference between two results of equal length, where both are finite.
func Gap(a, b []float64) float64 {
	gap := 0.0
	for i, value := range a {
		if difference := math.Abs(value - b[i]); difference > gap && !math.IsInf(difference, 0) {
			gap = difference
		}
	}
	return gap
}

// Largest returns the size of the largest finite value.
func Largest(values []float64) float64 {
	largest := 0.0
	for _, value := range values {
		if size := math.Abs(value); size > largest && !math.IsInf(size, 0) {
			largest = size
		}
	}
	return largest
}

// ulp32 returns the spacing of float32 values around size.
func ulp32(size float64) float64 {
	if size == 0 {
		return smallestNormal
	}
	_, exponent := math.Frexp(size)
	return max(math.Ldexp(1, exponent-24), smallestNormal)
}

// Shares returns each token's share of a tensor's own error, or nil if every token gets all of it.
//
// Rounding errors go with the size of the values, so a few huge tokens should not loosen the ordinary ones. Those
// keep the relative precision of the whole tensor, or else the largest gap measured among them. They are measured
// together, since one token's gap can be small by luck. others are the reference's results in its other precision.
func Shares(dtype string, ownError float64, values []float64, width int, others ...[]float64) []float64 {
	const huge, fewestValues, smallestShare = 8, 64, 1.0 / 256
	ownError /= Of(dtype).Rule(1) // on the scale of the gaps
	largest, share := Largest(values), smallestShare
	var ordinary []int
	for start := 0; start < len(values); start += width {
		token := values[start:][:width]
		if size := Largest(token); size*huge < largest {
			ordinary, share = append(ordinary, start/width), max(share, size/largest, ulp32(size)/ownError)
			for _, other := range others {
				share = max(share, Gap(token, other[start:][:width])/ownError)
			}
		}
	}
	if count := len(ordinary) * width; count < fewestValues || 2*count < len(values) || share >= 1 {
		return nil
	}
	shares := slices.Repeat([]float64{1}, len(values)/width)
	for _, token := range ordinary {
		shares[token] = share
	}
	return shares
}
