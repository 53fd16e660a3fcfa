// Package diagnose finds out why a block differs from PyTorch, from its outputs alone. It sends the block more
// cases, and looks for the fewest catalogued faults that make the spec answer as the block does.
//
// These terms are used throughout:
//
//   - An observation is a case and the block's reply to it. It counts if it decides the verdict. Those that do not
//     count are sent only to find the cause.
//   - A group is the observations that a block is likely to run through the same lines of code.
//   - A ladder is a series of tiny cases, each of which lets one more part of the block act than those before it.
//   - A change is one form of a fault at one site in the spec, and a set of changes is a guess at what the block does.
//   - A set accounts for an observation if the spec, with those changes, gives the block's reply to rounding.
//     An observation that the search finds no set for is unexplained.
//   - A row of attention scores is emptied when some changes hide all of its keys. Blocks differ in what they put there.
//   - A sign is evidence for a fault that cannot be reproduced, such as answers that vary between calls.
//
// [Inquiry.Run] sends the cases. signs.go then reads the signs, search.go finds each group's set with the
// strategies in strategies.go, and leftover.go says where anything unexplained begins.
package diagnose

import (
	"context"
	"reflect"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// mostGroups is how many groups get probes of their own. Any others are searched without.
const mostGroups = 8

// Inquiry is one review of one block.
type Inquiry struct {
	// Ask runs the block on some cases, in their order.
	Ask   func([]*suite.Case) ([]Reply, error)
	Maker *probe.Maker
	// Narrow, if set, makes cases at smaller widths than the settings demand, at which the block can also be built.
	Narrow *probe.Maker
	// Recorded is set when the cases are the user's own. The block may then be fit for just their size.
	Recorded bool
	// Class is set when the block is a PyTorch class, which is slow to build at another size.
	Class bool
	// Closed is set when no extremes are to be added to the cases: the user chose some, or exported them before.
	Closed bool
	// Lenient is set when a block that differs may yet pass, so that it must be tried at real sizes too.
	Lenient bool
	// OwnWeights is set when the block keeps the weights of the recorded cases. Untold is set too if it does not
	// know which layer a case is.
	OwnWeights, Untold bool

	ctx    context.Context
	loader spec.Loader
	groups []*group
	result Result
	// freeWidths and freeLengths are set when the block seems to take sizes other than those it has answered.
	freeWidths, freeLengths bool
	// layerPaths are those of the recorded layers, in order, for a block with its own weights.
	layerPaths []string

	// The rest is for reading signs.
	opening      *Observation     // the first case that the block answered
	maskOrders   []*Observation   // two masks, sent in both orders
	repeats      []repeat         // failing cases, each sent twice
	nudges       [][]*Observation // failing cases, each followed by copies with slightly moved inputs
	ladderNudged bool             // whether one of nudges is from a ladder
	unsteady     string           // how the answers vary, if they do so at random
}

// Result is what an inquiry found.
type Result struct {
	// Counted are the cases and checks that decide the verdict.
	Counted []*Observation
	// Checks are those of Counted that the checklist compares, group by group.
	Checks [][]*Observation
	Causes []Cause
	// Leftover is nil when the causes explain every failing case.
	Leftover *Leftover
	// Unstretched is set when the block failed at small sizes, and so was not sent real ones.
	Unstretched bool
	// IgnoresWeights is set when probes with different weights got one answer. They then locate nothing.
	IgnoresWeights bool
	// Unseen are the faults that could pass in the half precision of the cases.
	Unseen []*fault.Family
	// Onsets gives, for a stretched case that is wrong, the largest smaller one that is right.
	Onsets map[*Observation]Onset
}

// Found reports whether a family is among the causes.
func (r *Result) Found(family *fault.Family) bool {
	return slices.ContainsFunc(r.Causes, func(c Cause) bool { return c.Family == family })
}

// observations returns the ladder, the checks and the cases of every group.
func (q *Inquiry) observations() []*Observation {
	return slices.Concat(list.Map(q.groups, func(g *group) []*Observation { return slices.Concat(g.ladder, g.checks, g.cases) })...)
}

func (q *Inquiry) differsWhenShort() bool {
	return slices.ContainsFunc(q.result.Counted, func(o *Observation) bool { return o.Differs && !isLong(o) })
}

func lengthOf(o *Observation) int { return probe.SizeOf(o.Case).Length }
func isLong(o *Observation) bool  { return lengthOf(o) > 64 }

// Run sends the cases, then the checks and the extremes and, if anything differs, the probes that a diagnosis needs.
func (q *Inquiry) Run(ctx context.Context, cases []*suite.Case) (*Result, error) {
	q.ctx = ctx
	first, err := q.open(q.plan(cases))
	if err != nil {
		return nil, err
	}
	checks := q.planChecks()
	extremes := q.planExtremes()
	checks = append(checks, q.planSmallest()...)
	q.result.Counted = list.Keep(slices.Concat(first, checks, extremes), counts)

	// The ladder goes with the checks when it is already known to be needed, which saves a run.
	if err := q.send(slices.Concat(q.planRepeats(), checks, q.planLadders(), extremes)); err != nil {
		return nil, err
	}
	if q.Recorded {
		for _, o := range list.Drop(checks, answered) {
			o.Skipped, o.Differs = true, false
		}
	}
	// Real sizes take most of the time, and could not save a block that has failed. They do show where long cases start to fail.
	if q.result.Unstretched = q.differsWhenShort() && !q.Lenient && !q.Closed; !q.result.Unstretched {
		if err := q.stretch(); err != nil {
			return nil, err
		}
	}
	if slices.ContainsFunc(q.result.Counted, differs) {
		if err := q.send(slices.Concat(q.planRepeats(), q.planLadders())); err != nil {
			return nil, err
		}
		if err := q.send(q.planSecondLadders()); err != nil {
			return nil, err
		}
		if q.result.IgnoresWeights = q.ignoresWeights(); q.result.IgnoresWeights && q.Recorded {
			return &q.result, nil
		}
		if err := q.diagnose(); err != nil {
			return nil, err
		}
	}
	q.addFaint()
	q.result.Unseen = q.unseen()
	return &q.result, ctx.Err()
}

// Everything returns all that Run may send to a block that skips nothing, as far as it is known beforehand.
func (q *Inquiry) Everything(cases []*suite.Case) []*suite.Case {
	all := q.plan(cases)
	for _, o := range all {
		o.Tensors = map[string]tensor.Tensor[float64]{}
	}
	q.organise(all)
	probes, extremes := q.planChecks(), q.planExtremes()
	probes = append(probes, q.planSmallest()...)
	for _, o := range slices.Concat(probes, extremes) {
		o.Tensors = map[string]tensor.Tensor[float64]{}
	}
	for _, g := range q.groups[:min(len(q.groups), mostGroups)] {
		if size := q.smallSize(g); !size.Large() {
			probes = append(probes, q.planLadder(g, size)...)
		}
	}
	return slices.Concat(casesOf(all), q.withFloat32(probes), q.withFloat32(extremes), q.everyStretch())
}

// withFloat32 returns some cases, and then those in float64 again in float32. The block may turn out to skip float64.
func (q *Inquiry) withFloat32(observations []*Observation) []*suite.Case {
	cases := casesOf(observations)
	for _, o := range observations {
		if o.Config.DType == suite.Float64 && !q.Maker.Settings.Has("dtype") && !probe.IsHard(o.Case) {
			cases = append(cases, q.Maker.InFloat32(o.Case))
		}
	}
	return cases
}

// organise groups the first replies, and learns from those that were skipped what the block can be sent.
func (q *Inquiry) organise(first []*Observation) {
	if q.groups = groupsOf(first); q.OwnWeights {
		q.groups = groupsByWeights(first)
	}
	q.freeWidths = seemsFree(first, func(s probe.Size) [2]int { return [2]int{s.Config.DModel, s.Config.DimFeedforward} })
	q.freeLengths = seemsFree(first, func(s probe.Size) [2]int { return [2]int{s.Batch, s.Length} })
	offeredOthers := slices.ContainsFunc(first, func(o *Observation) bool { return !o.Config.Causal })
	if (offeredOthers || q.Recorded) && !slices.ContainsFunc(first, func(o *Observation) bool { return !o.Skipped && !o.Config.Causal }) {
		q.Maker.Causal = true
		if q.Narrow != nil {
			q.Narrow.Causal = true
		}
	}
}

func (q *Inquiry) plan(cases []*suite.Case) []*Observation {
	return q.planProbes(list.Map(cases, func(c *suite.Case) probe.Probe { return probe.Probe{Case: c} }), true)
}

func (q *Inquiry) planProbes(probes []probe.Probe, counts bool) []*Observation {
	return list.Map(probes, func(p probe.Probe) *Observation { return newObservation(p, &q.loader, counts) })
}

// planChecks gives each group the cases that the checklist compares. At large sizes, only one group of each kind of layer gets them.
func (q *Inquiry) planChecks() []*Observation {
	var all []*Observation
	checked := map[string]bool{}
	for _, g := range q.groups[:min(len(q.groups), mostGroups)] {
		size := g.ownSize(q.Maker)
		slow := size.Large() && (checked[size.Config.Layer] || size.Config.Parameters() > 10*probe.MostParameters || q.Recorded && size.Huge())
		if slow || g.template.Config.Generate > 0 || g.template.Group == probe.ProbeGroup || g.template.Group == probe.ExtremeGroup {
			continue
		}
		checked[size.Config.Layer] = true
		g.checks = q.planFor(g, q.makerFor(g).Checks(size, q.freeLengths && !q.Maker.Settings.Has("batch")))
		all, q.result.Checks = append(all, g.checks...), append(q.result.Checks, g.checks)
	}
	return all
}

// planLadders gives a ladder to each failing group that has none yet.
func (q *Inquiry) planLadders() []*Observation {
	var all []*Observation
	for place, g := range list.Keep(q.groups, (*group).fails) {
		size := q.smallSize(g)
		// What one large ladder finds usually explains the other groups of that kind of layer.
		covered := size.Large() && slices.ContainsFunc(q.groups, func(other *group) bool {
			return other.ladder != nil && other.template.Config.Layer == size.Config.Layer
		})
		if g.ladder == nil && place < mostGroups && !covered {
			size.Config.DType = g.failingDType()
			all = append(all, q.planLadder(g, size)...)
		}
	}
	return all
}

// planSecondLadders sends a ladder again, at the size of its group's cases, where the block refused it.
func (q *Inquiry) planSecondLadders() []*Observation {
	var all []*Observation
	for _, g := range q.groups {
		if len(g.ladder) == 0 || slices.ContainsFunc(g.ladder, answered) {
			continue
		}
		size := g.ownSize(q.Maker)
		size.Config.DType = g.failingDType()
		refused := probe.SizeOf(g.ladder[0].Case)
		if g.ladder, g.signs = nil, nil; !reflect.DeepEqual(size, refused) {
			all = append(all, q.planLadder(g, size)...)
		}
	}
	return all
}

// planLadder returns a group's ladder, and the probes for signs that go with it.
func (q *Inquiry) planLadder(g *group, size probe.Size) []*Observation {
	if size.Huge() || q.OwnWeights { // a ladder's files hold twenty times the weights
		return nil
	}
	maker := q.Maker
	if q.isNarrow(size.Config) {
		maker = q.Narrow
	}
	g.ladder, g.signs = q.planProbes(maker.Ladder(size), false), q.planProbes(maker.Signs(size), false)
	if width := g.template.Config.HeadWidth(); width != size.Config.HeadWidth() && probe.SizeOf(g.template.Case).Large() {
		g.ladder = append(g.ladder, q.planProbes(q.Maker.AtWidth(size, width), false)...)
	}
	planned := slices.Concat(g.ladder, g.signs)
	if q.maskOrders == nil && q.freeLengths && !q.Class && !q.Maker.Settings.Has("seq") && !size.Large() {
		q.maskOrders = q.planProbes(q.Maker.MaskOrders(size), false)
		planned = append(planned, q.maskOrders...)
	}
	if whole := list.First(g.ladder, isWhole); whole != nil && !q.ladderNudged && !size.Large() {
		q.ladderNudged = true
		planned = append(planned, q.planNudges(whole)...)
	}
	return planned
}

// send runs the block once, and judges its replies.
func (q *Inquiry) send(observations []*Observation) error {
	if len(observations) == 0 {
		return nil
	}
	// What is expected of the slow cases is computed while the block is at work on them.
	asking, stop := context.WithCancel(q.ctx)
	var foreseeing sync.WaitGroup
	defer foreseeing.Wait()
	foreseeing.Go(func() {
		for _, o := range slices.Backward(observations) {
			if asking.Err() == nil && o.isSlow() {
				_ = o.expectOnce() // judging it meets any error again
			}
		}
	})
	replies, err := q.Ask(casesOf(observations))
	if stop(); err != nil {
		return err
	}
	for i, o := range observations {
		if o.Reply = replies[i]; o.Tensors == nil && o.HasTag(suite.Extreme) {
			o.Skipped = true
		}
		if q.opening == nil && !o.Skipped {
			q.opening = o
		}
	}
	return inParallel(q.ctx, observations, (*Observation).judge)
}

func casesOf(observations []*Observation) []*suite.Case {
	return list.Map(observations, func(o *Observation) *suite.Case { return o.Case })
}

func inParallel[T any](ctx context.Context, items []T, do func(T) error) error {
	const mostWorkers = 8 // each may hold a large case's intermediate tensors
	var workers errgroup.Group
	workers.SetLimit(min(runtime.GOMAXPROCS(0), mostWorkers))
	for _, item := range items {
		workers.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return do(item)
		})
	}
	return workers.Wait()
}
