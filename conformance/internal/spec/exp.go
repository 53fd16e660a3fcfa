package spec

import "math"

// expSteps is how many equal ratios the table divides a doubling into.
const expSteps = 256

var powersOfTwo = func() (table [expSteps]float64) {
	for i := range table {
		table[i] = math.Exp2(float64(i) / expSteps)
	}
	return table
}()

// exponentiate replaces values that are at most 0 by their exponentials, to two ulps. A long case has tens of
// millions of scores, and math.Exp would take a third of a review's time on them.
func exponentiate(values []float64) {
	// The step is ln 2 / expSteps, in two parts so that a multiple of the first is exact.
	const high, low = 0x1.62e42feep-1 / expSteps, (math.Ln2 - 0x1.62e42feep-1) / expSteps
	for i, x := range values {
		switch {
		case x > -700:
			steps := int(x*(expSteps/math.Ln2) - 0.5)
			r := x - float64(steps)*high - float64(steps)*low
			power := powersOfTwo[steps&(expSteps-1)] * math.Float64frombits(uint64(steps>>8+1023)<<52)
			values[i] = power + power*(r+r*r*(1.0/2+r*(1.0/6+r*(1.0/24))))
		case x < -750:
			values[i] = 0
		default:
			values[i] = math.Exp(x)
		}
	}
}
