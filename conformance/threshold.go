package conformance

import "github.com/torchparity/torchparity/conformance/internal/tolerance"

// DTypes returns the names of the precisions in which cases are recorded, from the coarsest to the finest.
func DTypes() []string { return tolerance.Names() }

// Threshold returns the largest difference that rounding explains, given the reference's own error.
func Threshold(ownError float64) float64 { return tolerance.Threshold(ownError) }

// OwnError returns the reference's rounding error on a tensor, in dtype. gap is the Gap between its float32 and
// float64 results, and nearbyGaps are the same with the inputs moved by an ulp.
func OwnError(dtype string, values []float64, gap float64, nearbyGaps ...float64) float64 {
	return tolerance.OwnError(dtype, values, gap, nearbyGaps...)
}

// Gap returns the largest difference between two results of equal length, where both are finite.
func Gap(a, b []float64) float64 { return tolerance.Gap(a, b) }

// HalfLike returns "float16" or "bfloat16" if an error in a float32 case has the size of that dtype's rounding, and
// otherwise "". gap is the largest difference from the reference, and ownError is the reference's in float32.
func HalfLike(gap, ownError float64) string { return tolerance.HalfLike(gap, ownError) }
