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
	// excused: the changes leave shapes that do not fit, or drown the output in rounding, so any reply goes.
	excused
	// loose: all is reproduced but for rows that the changes empty, where the block has values of its own.
	loose
	// exact: those rows, if any, are zeros or NaN.
	exact
)

// nearMiss is the most thresholds that a difference can be, and still be only rounding that was misjudged.
const nearMiss = 64

// outcome is how the spec, under a set of changes, compares with a reply.
type outcome struct {
	// worst is the largest difference outside emptied rows, and excess is that over the threshold.
	worst, threshold, excess float64
	// distance ranks near misses. It is a mean of logarithms, so that every element that matches counts.
	distance float64
	// reproduced marks the elements that match as numbers.
	reproduced []bool
	// ownValues and sawNaN say what the block has in emptied rows.
	ownValues, sawNaN bool
	// unproved is set when some of those values are neither reproduced nor PyTorch's.
	unproved bool
	// nanPattern is set when the block has NaN throughout the emptied rows, and those are not all the rows.
	nanPattern bool
	misfit     bool
	// ownThreshold is set once the threshold comes from the changed spec's own rounding.
	ownThreshold bool
}

// quality allows differences of up to slack times the threshold.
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
	// reach is NaN wherever an emptied row has a say.
	reach  []float64
	misfit bool
}

// predict returns the prediction, and the work that it took.
func (o *Observation) predict(set fault.Set) (prediction, int) {
	if o.key(set) == "" {
		want := o.wantOutput().Value
		return prediction{Tensor: want, reach: want.Data}, 0
	}
	result, err := spec.Run(o.model(), spec.Options{Change: set.Apply})
	if err != nil {
		return prediction{misfit: true}, o.work / 2
	}
	return o.predicted(set, result)
}

func (o *Observation) predicted(set fault.Set, result *spec.Result) (prediction, int) {
	output := result.Tensors[suite.Output]
	p := prediction{Tensor: output, reach: output.Data, misfit: result.Misfit || !output.Shape.Equal(o.wantOutput().Value.Shape)}
	p.misfit = p.misfit || result.MayFail && !o.Output().Shape.Equal(output.Shape)
	if !result.Emptied {
		return p, result.Work
	}
	if spread, err := spec.Run(o.model(), spec.Options{Change: set.Apply, EmptyRow: math.NaN()}); err == nil {
		p.reach = spread.Tensors[suite.Output].Data
	}
	return p, 2 * result.Work
}

// try compares the reply with the spec under some changes, and returns the work that it took. Changes alter
// how rounding grows, but measuring that takes five runs, so it is done for a near miss or when thorough.
func (o *Observation) try(set fault.Set, thorough bool) (*outcome, int) {
	var p prediction
	var work int
	if o.sites == nil && len(set) > 0 { // most cases are run only once, so that run also finds their sites
		if sites, result, err := o.run(set); err == nil {
			o.sites = sites
			p, work = o.predicted(set, result)
		}
	}
	key := o.key(set)
	t := o.outcomes[key]
	if t != nil && (!thorough || t.ownThreshold || t.excess <= 1 || t.misfit) {
		return t, 0
	}
	if p.Absent() || key == "" {
		p, work = o.predict(set)
	}
	threshold := o.Threshold() * max(1, largest(p.Data)/max(largest(o.wantOutput().Value.Data), math.SmallestNonzeroFloat64))
	if o.narrow {
		threshold *= tolerance.Of(o.Config.DType).FinerThan(suite.Float32)
	}
	t = o.compare(p, threshold, o.shares(p))
	t.ownThreshold = key == "" || p.Absent()

	noisy := slices.ContainsFunc(set, func(c fault.Change) bool { return c.Form.Sign == fault.ByNoise })
	if !t.ownThreshold && t.excess > 1 && (thorough || noisy || t.excess < nearMiss) {
		own, ownShare, drowned := o.ownThreshold(set, noisy)
		share, widest := o.shares(p), max(threshold, own)
		t = o.compare(p, widest, func(i int) float64 { return max(threshold*share(i), own*ownShare(i)) / widest })
		t.ownThreshold, t.misfit = true, t.misfit || drowned
		work *= 6
	}
	o.outcomes[key] = t
	return t, work
}

// shares returns each element's share of the threshold. PyTorch's shares hold only for an output much like its own.
func (o *Observation) shares(p prediction) func(int) float64 {
	want := o.wantOutput()
	if want.Shares != nil && Gap(p.Data, want.Value.Data) < largest(want.Value.Data)*slices.Min(want.Shares) {
		return want.Share
	}
	return whole
}

func whole(int) float64 { return 1 }

// prove is try for a proof, which leaves out no element that differs. Where the changes empty a row, the block
// must have what an empty row gets: zeros, NaN, or what one of the usual finite fills gives.
func (o *Observation) prove(set fault.Set) (t *outcome, proved bool) {
	t, _ = o.try(set, true)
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
		if t, _ := o.try(filled, true); t.quality(1) >= loose && !t.unproved {
			return t, true
		}
	}
	return t, false
}

// ownThreshold measures the changed spec's own rounding, and reports whether that drowns the output.
func (o *Observation) ownThreshold(set fault.Set, noisy bool) (threshold float64, share func(int) float64, drowned bool) {
	expected, err := spec.Expect(o.model(), spec.Options{Change: set.Apply}, false)
	if err != nil {
		return 0, whole, false
	}
	threshold = tolerance.Threshold(expected[0].OwnError)
	if !noisy {
		return threshold, expected[0].Share, false
	}
	// A normalised value is about 1, so float32 errors near that say only that no digit is left.
	const saturated = 0.05
	scale := tolerance.Of(o.model().Config.DType).FinerThan(suite.Float32)
	rough, err := spec.Run(o.model(), spec.Options{Change: set.Apply, Rounding: 1})
	if err != nil || expected[0].OwnError*scale < saturated && !slices.ContainsFunc(rough.Tensors[suite.Output].Data, math.IsNaN) {
		return threshold, whole, false
	}
	return max(threshold, tolerance.Threshold(10/scale)), whole, scale == 1
}

func (o *Observation) compare(p prediction, threshold float64, share func(int) float64) *outcome {
	got := o.Output()
	t := &outcome{misfit: p.misfit}
	if got.Absent() || !got.Shape.Equal(p.Shape) {
		t.worst, t.excess, t.distance = math.Inf(1), math.Inf(1), math.Inf(1)
		return t
	}
	const farthest = 50 // the distance of NaN from a number
	threshold = max(threshold, math.SmallestNonzeroFloat64)
	t.reproduced = make([]bool, len(got.Data))
	compared, finiteInEmptied, want := 0, false, o.wantOutput().Value.Data
	for i, value := range got.Data {
		difference, threshold := math.Abs(value-p.Data[i]), max(threshold*share(i), math.SmallestNonzeroFloat64)
		switch t.reproduced[i] = difference <= threshold; {
		case o.unjudged(i):
			t.reproduced[i] = false
		case !finite(p.reach[i]):
			t.sawNaN, finiteInEmptied = t.sawNaN || !finite(value), finiteInEmptied || finite(value)
			own := finite(value) && !t.reproduced[i]
			t.ownValues, t.unproved = t.ownValues || own, t.unproved || own && (i >= len(want) || math.Abs(value-want[i]) > threshold)
		default:
			if math.IsNaN(difference) {
				difference = math.Inf(1)
			}
			compared++
			t.worst, t.excess = max(t.worst, difference), max(t.excess, difference/threshold)
			t.distance += min(math.Log(1+difference/threshold), farthest)
		}
	}
	t.threshold = threshold
	t.nanPattern = t.sawNaN && !finiteInEmptied && compared > 0
	if t.distance /= float64(compared); compared == 0 {
		t.distance = math.Inf(1)
	}
	return t
}

// improvesOn reports whether t reproduces numbers that other does not, and not by a hair. Where t leaves
// rows unmatched it needs many, since a row with one visible key is right under almost any mask.
func (t *outcome) improvesOn(other *outcome) bool {
	if other.excess > 1 && other.worst < 3*t.worst {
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

func largest(values []float64) float64 {
	size := 0.0
	for _, value := range values {
		if finite(value) {
			size = max(size, math.Abs(value))
		}
	}
	return size
}
