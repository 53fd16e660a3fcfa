package reference

import (
	"fmt"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// relations says how wrong values are related to the right ones, in clauses about a plural subject.
func relations(subject string, got tensor.Tensor[float64], want suite.Expected, sizes suite.Sizes) []string {
	if !got.Shape.Equal(want.Value.Shape) {
		return nil
	}
	if slices.ContainsFunc(got.Data, isNotFinite) {
		return []string{subject + " hold NaN or infinity"}
	}
	fits := func(a, b []float64, scale, shift float64) bool {
		for i, value := range b {
			if math.Abs(a[i]-scale*value-shift) > want.Limit()*max(1, math.Abs(scale)) {
				return false
			}
		}
		return true
	}
	var product, square, shift float64
	for i, value := range want.Value.Data {
		product, square, shift = product+value*got.Data[i], square+value*value, shift+(got.Data[i]-value)/float64(len(got.Data))
	}
	sorted := func(values []float64) []float64 { return slices.Sorted(slices.Values(values)) }
	switch {
	case fits(got.Data, want.Value.Data, 1, 0):
		return nil
	case square > 0 && fits(got.Data, want.Value.Data, product/square, 0):
		return []string{fmt.Sprintf("%s are %.6g times the reference's", subject, product/square)}
	case fits(got.Data, want.Value.Data, 1, shift):
		return []string{fmt.Sprintf("%s are the reference's %+.6g", subject, shift)}
	case len(got.Data) < 1<<22 && fits(sorted(got.Data), sorted(want.Value.Data), 1, 0):
		return []string{subject + " are the reference's in another order"}
	}
	return confinements(subject, got, want, sizes)
}

// confinements names each axis along which only some of the values are wrong.
func confinements(subject string, got tensor.Tensor[float64], want suite.Expected, sizes suite.Sizes) (clauses []string) {
	stride, names := len(got.Data), axisNames(got.Shape, sizes)
	for axis, size := range got.Shape {
		stride /= size
		isWrong := make([]bool, size)
		for i, value := range got.Data {
			isWrong[i/stride%size] = isWrong[i/stride%size] || math.Abs(value-want.Value.Data[i]) > want.Limit()
		}
		var wrong []int
		for index := range size {
			if isWrong[index] {
				wrong = append(wrong, index)
			}
		}
		switch first, count := slices.Index(isWrong, true), len(wrong); {
		case count == 0 || count == size || names[axis] == "":
		case count == 1:
			clauses = append(clauses, fmt.Sprintf("%s differ only at %s %d", subject, names[axis], first))
		case first+count == size:
			clauses = append(clauses, fmt.Sprintf("%s differ only from %s %d", subject, names[axis], first))
		case wrong[count-1] == first+count-1:
			clauses = append(clauses, fmt.Sprintf("%s differ only at %ss %d to %d", subject, names[axis], first, wrong[count-1]))
		}
	}
	return clauses
}

// axisNames goes by sizes, which the cases keep apart.
func axisNames(shape tensor.Shape, sizes suite.Sizes) []string {
	names := make([]string, len(shape))
	for axis, size := range shape {
		switch {
		case size == sizes.Length && slices.Contains(names, "position"):
			names[axis] = "key"
		case size == sizes.Length:
			names[axis] = "position"
		case axis == len(shape)-1:
			names[axis] = "feature"
		case size == sizes.Heads:
			names[axis] = "head"
		case size == sizes.Batch:
			names[axis] = "example"
		}
	}
	return names
}
