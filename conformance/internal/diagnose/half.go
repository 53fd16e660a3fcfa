package diagnose

import (
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// This file reads the signs of the faults of half precision, and ranks sets where its wide thresholds let several match.

// orInHalf returns usual, or half for a case in half precision.
func (o *Observation) orInHalf(usual, half float64) float64 {
	if o.Config.IsHalf() {
		return half
	}
	return usual
}

// inSpreads returns a - b for two outputs, in the spec's own errors.
func (o *Observation) inSpreads(a, b []float64) []float64 {
	differences, want := floats.SubTo(make([]float64, len(a)), a, b), o.wantOutput()
	for i := range differences {
		differences[i] /= want.OwnError * want.Share(i)
	}
	return differences
}

// distanceInSpreads returns the root mean square of the reply's differences from a prediction. NaN equals NaN.
func (o *Observation) distanceInSpreads(p prediction) float64 {
	const ofNaN = 100
	got := o.Output().Data
	differences := o.inSpreads(got, p.Data)
	for i, difference := range differences {
		if o.unjudged(i) || !finite(got[i]) && !finite(p.reach[i]) {
			differences[i] = 0
		} else if !finite(difference) {
			differences[i] = ofNaN
		}
	}
	return rootMeanSquare(differences)
}

func rootMeanSquare(values []float64) float64 {
	return floats.Norm(values, 2) / math.Sqrt(float64(len(values)))
}

// measureRanges notes whether a float16 case needs more than that dtype's range.
func (o *Observation) measureRanges() error {
	const nearly = 0.95 // the block's own rounding may take it over
	result, err := spec.Run(o.model(), spec.Options{Ranges: true})
	if err == nil {
		largest := nearly * tolerance.Of(suite.Float16).Largest
		if o.productOverflows = result.Product > largest; result.Stored > largest {
			o.Excuse = "the case's values do not fit in float16"
		}
	}
	return err
}

// overflowsScores returns the probe whose products of queries and keys the block cannot hold.
func (g *group) overflowsScores() *Observation {
	var fits, over *Observation
	for _, o := range g.cases {
		if probe.Is(o.Case, probe.ProductFits) {
			fits = o
		} else if probe.Is(o.Case, probe.ProductTooLarge) && !o.Skipped && !o.Output().Absent() {
			over = o
		}
	}
	if fits == nil || over == nil || !over.productOverflows || !allFinite(fits) || fits.Differs && allFinite(over) {
		return nil
	}
	return over
}

func allFinite(o *Observation) bool {
	return !o.Output().Absent() && !slices.ContainsFunc(o.Output().Data, func(value float64) bool { return !finite(value) })
}

func hasMask(o *Observation) bool {
	return slices.ContainsFunc(o.Inputs.Names(), func(name string) bool { return strings.HasSuffix(name, "_mask") })
}

// refusesFill reports whether the block stopped on a masked case, because a number did not fit a half precision.
func refusesFill(o *Observation) bool {
	return o.Config.IsHalf() && (o.Config.Causal || hasMask(o)) && !o.Skipped && strings.Contains(o.Failure, "without overflow")
}

// barelyMisses reports whether a set that acts on a case in half precision comes near to the reply. A fault changes the
// block's rounding, and a fitted value is inexact, so that is no sign of one more fault.
func (o *Observation) barelyMisses(set fault.Set) bool {
	return o.Config.IsHalf() && o.key(set) != "" && o.thorough(set).excess <= o.patience()
}

// blameRounding is the last resort. It adds one fault that only changes the rounding, or else all of them, if that accounts
// for everything that is unexplained.
func (s *search) blameRounding() {
	if len(s.unexplained) == 0 || !s.first.Config.IsHalf() || slices.ContainsFunc(s.unexplained, func(o *Observation) bool { return !allFinite(o) }) {
		return
	}
	left := byCost(slices.Clone(s.unexplained))
	var sets []fault.Set
	for _, form := range s.forms {
		if form.Sign == fault.ByRounding {
			sets = append(sets, changesLike(fault.Change{Form: form}, left[0].visit(s.set), s.set, nil))
		}
	}
	for _, changes := range append(sets, slices.Concat(sets...)) {
		set := s.set.With(changes...)
		misses := func(o *Observation) bool { return s.ctx.Err() != nil || o.thorough(set).quality(1) != exact }
		if len(changes) > 0 && !slices.ContainsFunc(left, misses) && slices.ContainsFunc(left, func(o *Observation) bool { return o.roundsLike(set) }) {
			s.set, s.accounted, s.unexplained = set, append(s.accounted, left...), nil
			return
		}
	}
}

// roundsLike reports whether the reply's error is like the rounding that a set adds. The order of a sum is unknown, so
// the two may agree only in size. That counts only for a small error in a short case, where few other faults are left.
func (o *Observation) roundsLike(set fault.Set) bool {
	const leastCosine, leastShare, small, shortestSum = 0.5, 0.15, 12, 64
	if c := o.Config; max(c.DModel, c.DimFeedforward, probe.SizeOf(o.Case).Memory, lengthOf(o)) < shortestSum {
		return false
	}
	exact := o.predict(set)
	rough, err := spec.Run(o.model(), spec.Options{Change: set.Apply, Rounding: 1})
	if err != nil || exact.misfit || !allFinite(o) {
		return false
	}
	got, added := o.inSpreads(o.Output().Data, exact.Data), o.inSpreads(rough.Tensors[suite.Output].Data, exact.Data)
	size, share := rootMeanSquare(got), rootMeanSquare(got)/rootMeanSquare(added)
	cosine := floats.Dot(got, added) / floats.Norm(got, 2) / floats.Norm(added, 2)
	return rootMeanSquare(added) > tolerance.TensorMargin && (cosine > leastCosine || !isLong(o) && size < small*tolerance.TensorMargin && share > leastShare && share < 1.5)
}

// nearest keeps the sets that come about as near to the replies as any does. It also asks cases that the search has yet
// to come to, and those that magnify.
func (s *search) nearest(o *Observation, sets []fault.Set) []fault.Set {
	const asNear = 0.2
	if !o.Config.IsHalf() || len(sets) < 2 {
		return sets
	}
	witnesses := []*Observation{o}
	if !isLong(o) {
		witnesses = append(witnesses, s.witnesses...)
	}
	losses := make([]float64, len(sets))
	for i, set := range sets {
		for _, witness := range witnesses {
			losses[i] += min(math.Log(max(s.try(witness, set).rms, s.noise)), farthest)
		}
	}
	var nearest []fault.Set
	for i, set := range sets {
		if losses[i] <= slices.Min(losses)+asNear {
			nearest = append(nearest, set)
		}
	}
	return nearest
}

// witnesses returns the probes that magnify, and a few failing cases from all over the group.
func (g *group) witnesses(observations []*Observation) []*Observation {
	const few = 8
	failing := list.Drop(observations, func(o *Observation) bool {
		return !o.Differs || o.Output().Absent() || o.cost > 2*g.template.cost
	})
	witnesses := g.magnifiers()
	for i := 0; i < len(failing); i += len(failing)/few + 1 {
		witnesses = append(witnesses, failing[i])
	}
	return witnesses
}

// computesInHalf returns a float32 case whose output moves unevenly as its inputs move evenly, and the half precision
// that does that. The nudges may take a few tokens across a kink or to another expert, so many values must be uneven.
func (q *Inquiry) computesInHalf(unsteady func(*Observation) bool) (shownBy *Observation, dtype string) {
	for _, steps := range q.nudges {
		o, uneven := steps[0], unevenness(steps)
		if o.Config.DType != suite.Float32 || uneven == nil || unsteady(o) || !o.Differs || !isMild(o) || uneven[len(uneven)*3/4] <= o.Noise()/8 {
			continue
		}
		if dtype := o.halfLike(uneven); dtype != "" {
			return o, dtype
		}
	}
	return nil, ""
}

// halfLike returns the half precision that an uneven float32 case seems to be computed in, or "".
func (o *Observation) halfLike(uneven []float64) string {
	got, want := o.Output().Data, o.wantOutput()
	for _, dtype := range []string{suite.BFloat16, suite.Float16} {
		if p := tolerance.Of(dtype); allFinite(o) && !slices.ContainsFunc(got, func(value float64) bool { return p.Round(value) != value }) {
			return dtype
		}
	}
	dtype := tolerance.HalfLike(o.error(), want.OwnError)
	if dtype == "" {
		return ""
	}
	// A nudge draws most of float16's roundings afresh, and few of bfloat16's. Another fault may make a block round more,
	// but then leaves an error far above the unevenness.
	switch redrawn := rootMeanSquare(uneven) / rootMeanSquare(floats.SubTo(make([]float64, len(got)), got, want.Value.Data)); {
	case redrawn > 2.8:
		return dtype
	case redrawn > 0.5:
		return suite.BFloat16
	}
	return ""
}
