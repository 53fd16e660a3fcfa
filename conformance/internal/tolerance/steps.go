package tolerance

// The precisions of a step that are no dtype: those of quantised weights, and none at all.
const (
	EightBits = "8 bits"
	FourBits  = "4 bits"
	Wrong     = "wrong"
)

// StepPrecisions are those that a step may have, the finest first.
var StepPrecisions = []string{Float32, Float16, BFloat16, EightBits, FourBits}

// StepMargins says by how many times a step's error may exceed the reference's own in each precision. Float32's error
// depends on the order of sums. The others are lengths of many roundings, which vary little.
var StepMargins = map[string]float64{Float32: Margin, Float16: 4, BFloat16: 4, EightBits: 2.5, FourBits: 2.5}

// StepPrecision returns the finest precision that accounts for a step's error, given the reference's own in each, or Wrong.
func StepPrecision(err float64, own map[string]float64) string {
	for _, precision := range StepPrecisions {
		if err <= StepMargins[precision]*own[precision] {
			return precision
		}
	}
	return Wrong
}

// These say by how many times a stored tensor's median block, and its worst, may exceed the usual error of its format.
const (
	UsualBlockMargin = 2
	WorstBlockMargin = 4
)

// UnrelatedBlock is an error that only a block of other values has.
const UnrelatedBlock = 0.2

// The usual errors of blocks, as shares of their largest value: above bfloat16's, above that of 8 bits, and that of 4 bits.
const aboveHalf, aboveEightBits, ofFourBits = 1e-3, 4e-3, 0.04

// FormatPrecision returns the precision of a product with weights whose blocks have some error and, for fewer than
// 4 bits, by how many times they are coarser still.
func FormatPrecision(blockError float64) (precision string, coarser float64) {
	switch {
	case blockError < aboveHalf:
		return BFloat16, 1
	case blockError < aboveEightBits:
		return EightBits, 1
	}
	return FourBits, max(1, blockError/ofFourBits)
}
