package diagnose

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// quality is how well a set of changes accounts for a reply.
type quality int

const (
	missed quality = iota
	// excused means that nothing can be compared: the changes leave shapes that do not fit, or drown the output in rounding.
	excused
	// loose means that the reply is reproduced except in emptied rows, where the block has values of its own.
	loose
	// exact means that the reply is reproduced, and that any emptied rows hold zeros or NaN.
	exact
)

// isNear reports whether a miss might be only rounding that was misjudged, and is worth the runs that would tell.
func (o *Observation) isNear(t *outcome) bool {
	if !o.Config.IsHalf() {
		return t.excess < o.nearMiss()
	}
	unchanged := o.quick(nil)
	return !o.isSlow() && t.excess < max(min(o.nearMiss(), 0.7*unchanged.excess), min(unchanged.excess/10, 64))
}

// nearMiss is how many times its threshold a difference can be, and still be only rounding that was misjudged.
func (o *Observation) nearMiss() float64 { return o.orInHalf(64, 3) }

// outcome is how the spec, under a set of changes, compares with a reply.
type outcome struct {
	// worst is the largest difference outside emptied rows. The reply passes there if excess is at most 1.
	worst, threshold, excess float64
	// distance ranks sets that miss. It is a mean of logarithms, so that every element that matches counts.
	distance float64
	// In half precision, rms is the size of the differences in the spec's own errors.
	rms float64
	// reproduced marks the elements that match as numbers.
	reproduced []bool
	// misfit is set when nothing can be compared.
	misfit bool
	// remeasured is set once the threshold allows for the changed spec's own rounding.
	remeasured bool

	// These say what the block has in emptied rows.
	ownValues  bool // numbers that are not reproduced
	unproved   bool // such numbers, which are not PyTorch's either
	sawNaN     bool // some NaN
	nanPattern bool // nothing but NaN, while other rows are not emptied
}

// quality grades the outcome, allowing differences of up to slack times the threshold.
func (t *outcome) quality(slack float64) quality {
	switch {
	case t.excess <= slack && !t.ownValues:
		return exact
	case t.excess <= slack:
		return loose
	case t.misfit:
		return excused
	}
	return missed
}

// prediction is the changed spec's output.
type prediction struct {
	tensor.Tensor[float64]
	// reach is NaN in every element that an emptied row affects.
	reach  []float64
	misfit bool
	work   int // that it took
}

func (o *Observation) predict(set fault.Set) prediction {
	if o.key(set) == "" {
		want := o.wantOutput().Value
		return prediction{Tensor: want, reach: want.Data}
	}
	result, err := spec.Run(o.model(), spec.Options{Change: set.Apply})
	if err != nil {
		return prediction{misfit: true, work: o.work / 2}
	}
	return o.predicted(set, result)
}

func (o *Observation) predicted(set fault.Set, result *spec.Result) prediction {
	output := result.Tensors[suite.Output]
	p := prediction{Tensor: output, reach: output.Data, misfit: result.Misfit || !output.Shape.Equal(o.wantOutput().Value.Shape)}
	p.misfit = p.misfit || result.MayFail && !o.Output().Shape.Equal(output.Shape)
	if p.work = result.Work; !result.Emptied {
		return p
	}
	if spread, err := spec.Run(o.model(), spec.Options{Change: set.Apply, EmptyRow: math.NaN()}); err == nil {
		p.reach = spread.Tensors[suite.Output].Data
	}
	p.work *= 2
	return p
}

// gapBetween returns how far apart the outputs under two sets are.
func (o *Observation) gapBetween(set, other fault.Set) float64 {
	return Gap(o.predict(set).Data, o.predict(other).Data)
}

// quick is try outside a search's budget.
func (o *Observation) quick(set fault.Set) *outcome {
	t, _ := o.try(set, false)
	return t
}

// thorough is try for a set that is already believed, so it is outside the budget too.
func (o *Observation) thorough(set fault.Set) *outcome {
	t, _ := o.try(set, true)
	return t
}

// try compares the reply with the spec under some changes, and returns the work that it took. Changes alter
// how rounding grows, but measuring that takes five runs, so it is done for a near miss or when thorough.
func (o *Observation) try(set fault.Set, thorough bool) (*outcome, int) {
	var p prediction
	if o.sites == nil && len(set) > 0 { // most cases are run only once, so that run also finds their sites
		if sites, result, err := o.run(set); err == nil {
			o.sites = sites
			p = o.predicted(set, result)
		}
	}
	key := o.key(set)
	t := o.outcomes[key]
	if t != nil && (!thorough || t.remeasured || t.excess <= 1 || t.misfit) {
		return t, 0
	}
	if p.Absent() || key == "" {
		p = o.predict(set)
	}
	want := o.asExpected(p)
	t = o.compare(p, want)
	t.remeasured = key == "" || p.Absent()

	noisy := slices.ContainsFunc(set, func(c fault.Change) bool { return c.Form.Sign == fault.ByNoise })
	if !t.remeasured && t.excess > 1 && (thorough || noisy || o.isNear(t)) {
		own, drowned := o.ownRounding(set, noisy)
		t = o.compare(p, widen(want, own))
		t.remeasured, t.misfit = true, t.misfit || drowned
		p.work *= 6
	}
	o.outcomes[key] = t
	return t, p.work
}

// asExpected returns a prediction with PyTorch's rounding error, scaled up if the prediction is the larger.
func (o *Observation) asExpected(p prediction) suite.Expected {
	want := o.wantOutput()
	size := tolerance.Largest(want.Value.Data)
	e := suite.Expected{Value: p.Tensor, Half: want.Half, OwnError: want.OwnError * max(1, tolerance.Largest(p.Data)/max(size, math.SmallestNonzeroFloat64))}
	if o.narrow {
		e.OwnError *= tolerance.Of(o.Config.DType).FinerThan(suite.Float32)
	}
	// PyTorch's shares hold only for an output much like its own.
	if want.Half && len(p.Data) == len(want.Shares) || want.Shares != nil && Gap(p.Data, want.Value.Data) < size*slices.Min(want.Shares) {
		e.Shares = want.Shares
	}
	return e
}

// widen gives each token of e the larger of two rounding errors.
func widen(e, other suite.Expected) suite.Expected {
	wide := suite.Expected{Value: e.Value, Half: e.Half, OwnError: max(e.OwnError, other.OwnError, math.SmallestNonzeroFloat64)}
	tokens := max(len(e.Shares), len(other.Shares))
	for token := range tokens {
		offset := token * len(e.Value.Data) / tokens
		wide.Shares = append(wide.Shares, max(e.OwnError*e.Share(offset), other.OwnError*other.Share(offset))/wide.OwnError)
	}
	return wide
}

// prove is stricter than try, because it leaves out no element that differs. In an emptied row the block
// must have what an empty row gets: zeros, NaN, or what one of the usual finite fills gives.
func (o *Observation) prove(set fault.Set) (t *outcome, proved bool) {
	t = o.thorough(set)
	if t.quality(1) < loose || !t.unproved {
		return t, t.quality(1) >= loose
	}
	sites := o.visit(set)
	for _, fill := range fault.HarmlessFills {
		filled := set
		for _, fill.Site = range sites {
			if fill.Form.AppliesAt(fill.Site) && !set.Clashes(fill) {
				filled = filled.With(fill)
			}
		}
		if t := o.thorough(filled); t.quality(1) >= loose && !t.unproved {
			return t, true
		}
	}
	return t, false
}

// ownRounding measures the changed spec's own rounding, and reports whether that drowns the output. Only a noisy set,
// which holds a fault that amplifies rounding, can do so.
func (o *Observation) ownRounding(set fault.Set, noisy bool) (own suite.Expected, drowned bool) {
	model := o.model()
	expected, err := spec.Expect(model, spec.Options{Change: set.Apply}, o.isSlow())
	if err != nil {
		return own, false
	}
	if own = expected[0]; !noisy {
		return own, false
	}
	// A normalised value is about 1, so float32 errors near that say only that no digit is left.
	const saturated = 0.05
	if own.Half && !hasLargeMean(o) {
		return own, false
	}
	finer := max(tolerance.Of(model.Config.DType).FinerThan(suite.Float32), 1)
	rough, err := spec.Run(model, spec.Options{Change: set.Apply, Rounding: 1})
	if err != nil || own.OwnError*finer < saturated && !slices.ContainsFunc(rough.Tensors[suite.Output].Data, math.IsNaN) {
		return suite.Expected{OwnError: own.OwnError}, false
	}
	return suite.Expected{OwnError: max(own.OwnError, 10/finer)}, finer == 1
}

// farthest is the distance of NaN from a number.
const farthest = 50

// compare judges the reply as any answer is judged, leaving out the emptied rows. It notes what the block has in those.
func (o *Observation) compare(p prediction, want suite.Expected) *outcome {
	got := o.Output()
	t := &outcome{misfit: p.misfit, worst: math.Inf(1), excess: math.Inf(1), distance: math.Inf(1), rms: math.Inf(1)}
	if got.Absent() || !got.Shape.Equal(p.Shape) {
		return t
	}
	differences := make([]float64, len(got.Data))
	t.reproduced = make([]bool, len(got.Data))
	compared, distance, finiteInEmptied, torch := 0, 0.0, false, o.wantOutput().Value.Data
	for i, value := range got.Data {
		difference, threshold := math.Abs(value-p.Data[i]), max(want.Threshold(i), math.SmallestNonzeroFloat64)
		near := threshold
		if want.Half { // few elements come near the threshold of a single one
			near /= 4
		}
		switch t.reproduced[i] = difference <= near; {
		case o.unjudged(i):
			t.reproduced[i] = false
		case !finite(p.reach[i]):
			t.sawNaN, finiteInEmptied = t.sawNaN || !finite(value), finiteInEmptied || finite(value)
			own := finite(value) && !(difference <= threshold)
			t.ownValues, t.unproved = t.ownValues || own, t.unproved || own && (i >= len(torch) || math.Abs(value-torch[i]) > threshold)
		default:
			if math.IsNaN(difference) {
				difference = math.Inf(1)
			}
			compared++
			differences[i], distance = difference, distance+min(math.Log(1+difference/near), farthest)
		}
	}
	want.Value.Data = make([]float64, len(differences)) // the differences should be zeros
	_, diff, threshold := want.Worst(differences)
	t.worst, t.excess, t.threshold = slices.Max(append(differences, 0)), diff/max(threshold, math.SmallestNonzeroFloat64), want.Limit()
	if want.Half && len(got.Data) == len(torch) {
		t.rms = o.distanceInSpreads(p)
	}
	if compared > 0 {
		t.distance, t.nanPattern = distance/float64(compared), t.sawNaN && !finiteInEmptied
	}
	return t
}

// improvesOn reports whether t reproduces numbers that other does not, and not by a hair. Where t leaves
// rows unmatched it needs many, since a row with one visible key is right under almost any mask.
func (t *outcome) improvesOn(other *outcome, half bool) bool {
	if other.excess > 1 && !half && other.worst < 3*t.worst {
		return false
	}
	// Half precision has wide thresholds, and a true cause stays well inside them. Nor is it enough to have widened them.
	if other.excess > 1 && half && (t.excess > 0.7 || other.excess < 2*t.excess || !t.ownValues && other.rms < 1.3*t.rms) {
		return false
	}
	gained := 0
	for i, reproduced := range t.reproduced {
		if reproduced && (len(other.reproduced) != len(t.reproduced) || !other.reproduced[i]) {
			gained++
		}
	}
	return gained > 0 && (!t.ownValues || gained >= len(t.reproduced)/5)
}

func finite(value float64) bool { return math.Abs(value) <= math.MaxFloat64 }
