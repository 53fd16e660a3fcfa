package tolerance

import (
	"math"
	"slices"
)

// In half precision, Margin times the largest error would be a good part of the output itself. So each element's
// difference is measured in the reference's own error there, and these are pooled as a root mean square. A larger pool
// varies less by chance, and gets a lower limit. The small pools keep a fault in one place from hiding in a mean.
const (
	ElementMargin = 16 // one element
	LineMargin    = 6  // a token, a feature or a head
	TensorMargin  = 3  // all elements
)

// Spreads returns the size of the reference's own error on each element of a tensor, in a half precision. truth is its
// result in float64, roughs are one or more of its results in dtype, and width is the length of a token.
//
// One element's error is a single draw, so it is taken from the element's token and feature. Values that are not
// finite are passed over.
func Spreads(dtype string, truth []float64, width int, roughs ...[]float64) []float64 {
	p, tokens := Of(dtype), len(truth)/width
	spreads, own, sizes, relative := make([]float64, len(truth)), make([]float64, tokens), make([]float64, tokens), make([]float64, tokens)
	for token := range tokens {
		values := truth[token*width:][:width]
		for _, rough := range roughs {
			own[token] = max(own[token], rootMeanSquare(width, func(i int) float64 { return rough[token*width+i] - values[i] }))
		}
		sizes[token] = rootMeanSquare(width, func(i int) float64 { return values[i] })
		relative[token] = own[token] / max(sizes[token], p.Tiniest)
	}
	// A token's error can be small by luck, so it gets at least the usual one. A few huge tokens do not move that.
	usual, usualRelative := upperQuartile(own), upperQuartile(relative)
	for token := range own {
		own[token] = max(own[token], usual, usualRelative*sizes[token], p.Tiniest)
	}

	for feature := range width {
		// Trained models have a few features that are far larger than the rest, and so are their errors.
		factor := 1.0
		for _, rough := range roughs {
			factor = max(factor, rootMeanSquare(tokens, func(token int) float64 {
				return (rough[token*width+feature] - truth[token*width+feature]) / own[token]
			}))
		}
		for token := range tokens {
			at := token*width + feature
			spreads[at] = max(own[token]*factor, p.Roundoff/2*Largest(truth[at:at+1]))
		}
	}
	return spreads
}

// Excess returns how far the worst pool of some differences is over its limit, so that they pass at 1 or less. Each
// difference is given in spreads, and must be finite.
func Excess(differences []float64, shape []int) float64 {
	excess := Largest(differences) / ElementMargin
	pool := func(limit float64, count, first, step int) {
		// A few elements are little better than one.
		limit = max(limit, ElementMargin/math.Sqrt(float64(count)))
		excess = max(excess, rootMeanSquare(count, func(i int) float64 { return differences[first+i*step] })/limit)
	}
	pool(TensorMargin, len(differences), 0, 1)
	if len(shape) < 2 {
		return excess
	}
	width := shape[len(shape)-1]
	for feature := range width {
		pool(LineMargin, len(differences)/width, feature, width)
	}
	for first := 0; first < len(differences); first += width { // a head's rows are among these
		pool(LineMargin, width, first, 1)
	}
	return excess
}

// HalfLike returns the half precision whose rounding has the size of an error in a float32 case, or "" if neither has.
// gap is the largest difference from the reference, and ownError is the reference's in float32. The size alone does
// not prove that rounding is the cause.
func HalfLike(gap, ownError float64) string {
	// Between them lies a factor of 8. A single step in half precision gives a small part of a whole block's error.
	switch own := ownError * Of(Float32).FinerThan(Float16); {
	case gap > own/64 && gap <= 2*own:
		return Float16
	case gap > 2*own && gap <= 64*own:
		return BFloat16
	}
	return ""
}

// rootMeanSquare is that of some values, with 0 for any that is not finite.
func rootMeanSquare(count int, value func(int) float64) float64 {
	sum := 0.0
	for i := range count {
		if v := value(i); math.Abs(v) <= math.MaxFloat64 {
			sum += v * v
		}
	}
	return math.Sqrt(sum / float64(count))
}

func upperQuartile(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)-1)*3/4]
}
