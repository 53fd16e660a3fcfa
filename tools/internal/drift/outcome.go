package drift

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// outcome is what one version made of one case in one trial.
type outcome struct {
	skipped  string // why the case does not apply
	raised   string // the error, in one line
	raisedAt string // the submodule that raised it

	// results decide whether anything changed, and stages only say where. Both are in the order computed.
	results, stages []value
	// wrongBy is how far the output is from the same version's plain path with every tensor in float64.
	// It is 0 when rounding explains the distance, and NaN when only one of them holds a number.
	wrongBy float64
}

// value is one tensor of an outcome.
type value struct {
	name string
	tensor.Tensor[float64]
	ownError float64 // this version's rounding error on it
	ulp      float64 // the least that ownError can be
	// wide is the plain path's result with every tensor in float64, if that was computed. A rounding error
	// in the value's own dtype is widening times as large as the same one in wide.
	wide     tensor.Tensor[float64]
	widening float64
}

func (o *outcome) wrong() bool { return o.wrongBy != 0 }

func (o *outcome) hasNaN() bool {
	return slices.ContainsFunc(o.results, func(v value) bool { return slices.ContainsFunc(v.Data, math.IsNaN) })
}

func find(values []value, name string) (value, bool) {
	at := slices.IndexFunc(values, func(v value) bool { return v.name == name })
	if at < 0 {
		return value{}, false
	}
	return values[at], true
}

// level is how far apart two outcomes are.
type level int

const (
	same level = iota
	rounding
	behaviour
)

func (l level) String() string {
	return [...]string{conformance.DriftSame, conformance.DriftRounding, conformance.DriftBehaviour}[l]
}

// symptom is the way in which the newer of two outcomes differs.
type symptom int

const (
	moves symptom = iota
	becomesNaN
	leavesNaN
	reshapes // or comes, or goes
	startsRaising
	stopsRaising
)

// change is the difference between two outcomes, or two tensors.
type change struct {
	level              level
	symptom            symptom
	tensor             string
	maxDiff, threshold float64 // NaN unless the symptom is moves
}

func categorical(symptom symptom, tensor string) change {
	return change{behaviour, symptom, tensor, math.NaN(), math.NaN()}
}

// compare returns the first of the largest changes from one version's outcome to another's.
func compare(older, newer *outcome) change {
	return compareWithin(older, newer, sharedOwnError)
}

// sharedOwnError is the rounding error that two versions are held to. It starts from the smaller of their
// own, since a version that goes wrong in float32 alone must not widen its own threshold. It rises towards
// the larger as far as their float64 results differ in proportion: that is the mark of a formula that
// rounds worse, and not of another result.
func sharedOwnError(a, b value) float64 {
	smaller, larger := min(a.ownError, b.ownError), max(a.ownError, b.ownError)
	if a.wide.Absent() || b.wide.Absent() || !a.wide.Shape.Equal(b.wide.Shape) {
		return smaller
	}
	confirmed := conformance.Gap(a.wide.Data, b.wide.Data) * a.widening
	if confirmed > conformance.Threshold(larger) {
		return smaller
	}
	return max(smaller, min(confirmed, larger))
}

// compareTrials is compare for two trials of one version. Noise inflates a measured rounding error, and
// would hide behind it, so trials are held to the least threshold that there is.
func compareTrials(first, again *outcome) change {
	return compareWithin(first, again, func(a, b value) float64 { return min(a.ulp, b.ulp) })
}

func compareWithin(older, newer *outcome, ownError func(a, b value) float64) change {
	switch {
	case older.raised != "" && newer.raised != "": // the wording of an error is no result
		return change{}
	case newer.raised != "":
		return categorical(startsRaising, "")
	case older.raised != "":
		return categorical(stopsRaising, "")
	}
	var largest change
	for _, a := range older.results {
		b, found := find(newer.results, a.name)
		if !found {
			return categorical(reshapes, a.name)
		}
		if change := compareValues(a, b, ownError(a, b)); change.level == behaviour {
			return change
		} else if change.level > largest.level {
			largest = change
		}
	}
	for _, b := range newer.results {
		if _, found := find(older.results, b.name); !found {
			return categorical(reshapes, b.name)
		}
	}
	return largest
}

// compareValues differs from a conformance check in one way: two versions that give NaN, or the same
// infinity, in the same place agree there.
func compareValues(older, newer value, ownError float64) change {
	if !older.Shape.Equal(newer.Shape) {
		return categorical(reshapes, older.name)
	}
	if slices.EqualFunc(older.Data, newer.Data, sameBits) {
		return change{}
	}
	want, got := older.Clone(), newer.Clone()
	for i, a := range older.Data {
		switch b := newer.Data[i]; {
		case sameBits(a, b):
			want.Data[i], got.Data[i] = 0, 0
		case math.IsNaN(a):
			return categorical(leavesNaN, older.name)
		case math.IsNaN(b):
			return categorical(becomesNaN, older.name)
		}
	}
	result := conformance.Compare(
		&suite.Case{Expected: []suite.Expected{{Name: suite.Output, Value: want, OwnError: ownError}}},
		conformance.Answer{Tensors: map[string]tensor.Tensor[float64]{suite.Output: got}},
	)
	moved := change{behaviour, moves, older.name, float64(result.MaxDiff), float64(result.Threshold)}
	if result.Status == conformance.Passed {
		moved.level = rounding
	}
	return moved
}

func sameBits(a, b float64) bool {
	return math.Float64bits(a) == math.Float64bits(b) || math.IsNaN(a) && math.IsNaN(b)
}
