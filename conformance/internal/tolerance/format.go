package tolerance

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
