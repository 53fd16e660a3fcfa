package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// This file reads the signs of faults that no change to the spec can reproduce.

// repeat is one case sent twice.
type repeat struct{ first, second *Observation }

// planRepeats sends a few failing cases again, as they were and with nudged inputs. It does so only once.
func (q *Inquiry) planRepeats() []*Observation {
	failing := list.Keep(q.result.Counted, differs)
	if len(failing) == 0 || q.repeats != nil {
		return nil
	}
	if ordinary := list.Drop(failing, func(o *Observation) bool { return o.HasTag(suite.Extreme) }); len(ordinary) > 0 {
		failing = ordinary
	} else {
		failing = byCost(failing)[:1]
	}
	var planned []*Observation
	last := len(failing) - 1
	indices := slices.Compact([]int{last, last / 2, last / 4, 0})
	if probe.SizeOf(failing[0].Case).Large() {
		indices = indices[:1]
	}
	for _, index := range indices {
		q.repeats = append(q.repeats, repeat{failing[index], failing[index].again()})
		planned = append(planned, q.repeats[len(q.repeats)-1].second)
	}

	// A step in a coarser precision may affect only some cases. If other faults affect the rest, those cases fail by the least.
	for _, dtype := range tolerance.Names() {
		wrong := list.Drop(failing, func(o *Observation) bool {
			return o.Config.DType != dtype || o.Config.Generate > 0 || !finite(o.error()) || o.passes(o.wantOutput()) || dtype == suite.Float32 && !isMild(o)
		})
		if len(wrong) == 0 {
			continue
		}
		least := slices.MinFunc(wrong, func(a, b *Observation) int { return cmp.Compare(a.error()/a.Threshold(), b.error()/b.Threshold()) })
		for _, o := range slices.Compact([]*Observation{wrong[0], least}) {
			planned = append(planned, q.planNudges(o)...)
		}
	}
	return planned
}

// isMild reports whether a case magnifies rounding so little that nudges of float32's size move its output evenly.
func isMild(o *Observation) bool {
	const mostRoundings = 16
	want := o.wantOutput()
	variation := slices.Max(want.Value.Data) - slices.Min(want.Value.Data) // and not their size, which a large mean would raise
	return o.Config.Optimizer == "" && !o.Special && want.OwnError < mostRoundings*tolerance.Of(suite.Float32).Roundoff*variation
}

// planNudges returns a case, moved by one, two and three tiny steps.
func (q *Inquiry) planNudges(o *Observation) []*Observation {
	steps := []*Observation{o}
	for step := range 3 {
		nudged, err := probe.Nudged(o.Case, step+1)
		if err != nil || o.Config.IsHalf() {
			return nil // loading the case for the search reports the error
		}
		steps = append(steps, o.like(nudged))
	}
	q.nudges = append(q.nudges, steps)
	return steps[1:]
}

// again returns the same case under another name.
func (o *Observation) again() *Observation {
	p := o.Probe
	p.Case = new(*o.Case)
	p.Name += "-again"
	return o.like(p)
}

// like observes a probe from which the same is expected as from o.
func (o *Observation) like(p probe.Probe) *Observation {
	other := newObservation(p, o.loader, false)
	other.WeightsPrefix = o.WeightsPrefix
	other.Want = o.Want
	return other
}

// Gap returns the largest difference between two runs of values, in which NaN equals NaN.
func Gap(a, b []float64) float64 {
	if !slices.EqualFunc(a, b, func(x, y float64) bool { return finite(x) == finite(y) }) {
		return math.Inf(1)
	}
	return tolerance.Gap(a, b)
}

// Noise is the most that a block's own rounding moves its output, whatever else is wrong with it.
func (o *Observation) Noise() float64 {
	if want := o.wantOutput(); want.Half {
		return want.Limit() / 2 * max(1, tolerance.Largest(o.Output().Data)/tolerance.Largest(want.Value.Data))
	}
	return max(o.leeway()*o.Threshold(), tolerance.Threshold(tolerance.OwnError(o.Config.DType, o.Output().Data, 0)))
}

func (r repeat) gap() float64 { return Gap(r.first.Output().Data, r.second.Output().Data) }

func (r repeat) differs() bool {
	return r.first != nil && r.second != nil && !r.first.Skipped && !r.second.Skipped && r.gap() > r.first.Noise()
}

// Find returns the observation with this role if the block gave an output for it, or nil.
func Find(observations []*Observation, role string) *Observation {
	return list.First(observations, func(o *Observation) bool { return o.Role == role && !o.Skipped && !o.Output().Absent() })
}

func twice(observations []*Observation, role string) repeat {
	return repeat{Find(observations, role), Find(observations, role+probe.Twice)}
}

// Token returns the features of one token of the output, or nil if that has the wrong shape.
func (o *Observation) Token(example, position int) []float64 {
	output := o.Output()
	if len(output.Shape) != 3 || !output.Shape.Equal(o.wantOutput().Value.Shape) {
		return nil
	}
	if !o.Config.BatchFirst {
		example, position = position, example
	}
	return output.Data[(example*output.Shape[1]+position)*output.Shape[2]:][:output.Shape[2]]
}

// spread returns how far apart identical tokens came out, between calls or between examples.
func (r repeat) spread() (apart float64) {
	size := probe.SizeOf(r.first.Case)
	for token := range size.Batch * size.Length {
		position := token % size.Length
		apart = max(apart, Gap(r.first.Token(token/size.Length, position), r.first.Token(0, position)))
	}
	if r.differs() {
		return max(apart, r.gap())
	}
	return apart
}

// varies reports whether identical tokens came out far apart.
func (r repeat) varies() bool {
	return r.first != nil && (r.differs() || r.spread() > r.first.Noise()*1e3 && !r.first.Config.IsHalf())
}

// coincides reports whether some identical tokens came out the same while others did not. Dropout over a few
// units does that, because it has few outcomes. Other noise never repeats itself.
func (r repeat) coincides() bool {
	same, different := false, false
	size := probe.SizeOf(r.first.Case)
	for position := range size.Length {
		var tokens [][]float64
		for example := range size.Batch {
			tokens = append(tokens, r.first.Token(example, position), r.second.Token(example, position))
		}
		for i, token := range tokens {
			for j, other := range tokens[:i] {
				apart := Gap(token, other) > r.first.Noise()
				same, different = same || !apart, different || apart && (size.Batch == 1 || i%2 == j%2)
			}
		}
	}
	return same && different
}

// dropsInEval returns the probe that shows dropout in eval mode, if any, and whether it acts even when the
// configuration's dropout is 0.
func (g *group) dropsInEval() (shownBy repeat, always bool) {
	with, without, few := twice(g.signs, probe.AlikeWithDropout), twice(g.signs, probe.Alike), twice(g.signs, probe.FewUnits)
	switch {
	case without.first != nil && without.first.Config.DropsOut():
		return repeat{}, false
	case with.varies() && without.first != nil && !without.varies():
		return with, false
	case few.differs() && few.coincides():
		return few, true
	}
	return repeat{}, false
}

// unevenness returns the sizes of the output's third differences over a case's nudges, from the smallest. At steps
// this small, those of a smooth function are far below the rounding of the case's dtype.
func unevenness(steps []*Observation) (sizes []float64) {
	first := steps[0].Output().Data
	if slices.ContainsFunc(steps, func(step *Observation) bool { return len(step.Output().Data) != len(first) }) {
		return nil
	}
	for i, y0 := range first {
		if third := y0 - 3*steps[1].Output().Data[i] + 3*steps[2].Output().Data[i] - steps[3].Output().Data[i]; finite(third) {
			sizes = append(sizes, math.Abs(third))
		}
	}
	slices.Sort(sizes)
	return sizes
}

// computesInFloat32 returns a float64 case whose output moves unevenly as its inputs move evenly.
func (q *Inquiry) computesInFloat32(unsteady func(*Observation) bool) (shownBy *Observation, size float64) {
	for _, steps := range q.nudges {
		if o, sizes := steps[0], unevenness(steps); o.Config.DType == suite.Float64 && sizes != nil && !unsteady(o) {
			if uneven := slices.Max(sizes); uneven > 100*o.Noise() && uneven < o.Noise()*tolerance.Of(suite.Float64).FinerThan(suite.Float32) {
				return o, uneven
			}
		}
	}
	return nil, 0
}

// hasOwnHead returns the probe in which a tied head gives logits although the token embeddings are zero.
func (g *group) hasOwnHead() *Observation {
	zeroTable, zeroState := Find(g.signs, probe.NoTokenTable), Find(g.signs, probe.NoFinalState)
	if zeroTable != nil && zeroState != nil && tolerance.Largest(zeroTable.Output().Data) > 0 && !zeroState.Differs {
		return zeroTable
	}
	return nil
}

// leakingRepeat returns a case that got another answer the second time, although dropout does not explain it.
// It returns the zero repeat if there is none.
func (q *Inquiry) leakingRepeat(random func(*Observation) bool) repeat {
	repeats := slices.Clone(q.repeats)
	for _, g := range q.groups {
		repeats = append(repeats, repeat{Find(g.checks, probe.Batch), Find(g.checks, probe.Again)}, twice(g.signs, probe.Alike))
	}
	return list.First(repeats, func(r repeat) bool { return r.differs() && !random(r.first) && !r.first.Config.DropsOut() })
}

// keepsFirstMask returns a probe that was answered with the mask of the call before. This is the leak that
// no repeat shows, when the block lives in this process and so is never started afresh.
func (q *Inquiry) keepsFirstMask() *Observation {
	if len(q.maskOrders) != 4 {
		return nil
	}
	for pair := range slices.Chunk(q.maskOrders, 2) {
		if pair[0].Skipped || pair[0].Differs || !pair[1].Differs || (repeat{pair[0], pair[1]}).differs() {
			return nil
		}
	}
	return q.maskOrders[1]
}

// separateLeak sends everything again in the opposite order, and returns the observations that earlier calls
// did not affect. leaks is false if the block seems simply random, because it is wrong even in the first case of a run,
// differently each time and with no pattern.
func (q *Inquiry) separateLeak() (steady map[*Observation]bool, leaks bool, err error) {
	steady = map[*Observation]bool{}
	var repeats []repeat
	for _, o := range q.observations() {
		if o.Differs && !probe.SizeOf(o.Case).Large() {
			repeats = append(repeats, repeat{o, o.again()})
		}
		steady[o] = !o.Differs
	}
	planned := list.Map(repeats, func(r repeat) *Observation { return r.second })
	slices.Reverse(planned)
	opening := q.opening
	var series []*Observation
	for i := range 5 {
		series = append(series, opening.again())
		series[i].Name += strconv.Itoa(i)
	}
	if err := q.send(slices.Concat(series[:1], planned, series[1:])); err != nil {
		return nil, false, err
	}
	for _, r := range repeats {
		steady[r.first] = !r.differs()
	}
	steady[opening] = !opening.Differs || !(repeat{opening, series[0]}).differs()
	return steady, steady[opening] || follows(series[2], series[3], series[4]), nil
}

// follows reports whether answers to one case, three times running, settle or drift as state makes them do.
// Two steps of noise are about as large as each other, and far from parallel.
func follows(a, b, c *Observation) bool {
	if before, after := (repeat{a, b}).gap(), (repeat{b, c}).gap(); !finite(before) || !finite(after) || after <= before/4 {
		return true
	}
	first := floats.SubTo(make([]float64, len(a.Output().Data)), b.Output().Data, a.Output().Data)
	second := floats.SubTo(make([]float64, len(first)), c.Output().Data, b.Output().Data)
	return math.Abs(floats.Dot(first, second)) > 0.8*floats.Norm(first, 2)*floats.Norm(second, 2)
}

func hasLargeMean(o *Observation) bool { return strings.HasPrefix(o.Role, probe.LargeMean) }

func describeRepeat(r repeat) string {
	if gap := r.gap(); finite(gap) {
		return fmt.Sprintf("the same case, sent twice, gets answers %.1e apart", gap)
	}
	return "the same case, sent twice, gets different answers"
}
