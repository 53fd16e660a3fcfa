package diagnose

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Cause is a fault that was reproduced, or that showed by a sign.
type Cause struct {
	fault.Cause
	// Sign says what the probe showed, for a cause with no changes.
	Sign  string
	Stage string
	// Setting is the one under which the block may be right.
	Setting string
	// Size is how far the cause alone moves the output of Case.
	Size float64
	Case *Observation
}

// Has reports whether a cause is among those that account for the observation.
func (o *Observation) Has(cause Cause) bool {
	return o.Differs && (cause.Family == fault.ReducedPrecision && o.narrow || cause.Family == o.spoiltBy) || slices.ContainsFunc(o.Changes, cause.Changes.Holds)
}

// diagnose names the causes, once the probes are in.
func (q *Inquiry) diagnose() error {
	narrow, explained, err := q.readSigns()
	if err != nil {
		return err
	}
	if q.OwnWeights {
		if err := q.splitModels(); err != nil {
			return err
		}
	}
	failing := list.Keep(q.groups, (*group).fails)
	for _, g := range failing {
		g.ladder, g.checks, g.cases = list.Drop(g.ladder, explained), list.Drop(g.checks, explained), list.Drop(g.cases, explained)
		prepare := func(o *Observation) error { return o.prepare(narrow) }
		if err := inParallel(q.ctx, g.inOrder(tolerance.FinestFirst()...), prepare); err != nil {
			return err
		}
	}

	// Where only long cases fail, the shortest of them says the most, and costs the least.
	slices.SortStableFunc(failing, func(a, b *group) int { return a.shortestFailure() - b.shortestFailure() })
	q.dropRightLadders(failing)
	if err := q.searchAll(failing); err != nil {
		return err
	}
	q.dropSpareFamilies(failing)
	q.dropNarrowFaults(failing)
	if err := inParallel(q.ctx, failing, (*group).settle); err != nil {
		return err
	}
	q.result.Causes = append(reproducedCauses(failing), q.result.Causes...)
	// A leak may happen to spoil a case in the same way twice.
	if !q.result.Found(fault.StateLeak) {
		q.result.Leftover = leftoverOf(failing, q.unsteady)
	}
	if left := q.result.Leftover; left != nil && q.result.IgnoresWeights {
		left.From, left.Stage, left.LocatedBy = "", suite.Output, ""
	}
	if q.OwnWeights {
		q.placeInLayers(failing)
	}
	return q.ctx.Err()
}

// readSigns names the faults that show by signs. It returns whether float64 cases deserve only float32's
// thresholds, and which observations those faults explain.
func (q *Inquiry) readSigns() (narrow bool, explained func(*Observation) bool, err error) {
	name := func(family *fault.Family, stage, sign string, o *Observation, size float64) {
		if !q.result.Found(family) {
			q.result.Causes = append(q.result.Causes, Cause{Cause: fault.Cause{Family: family}, Sign: sign, Stage: stage, Size: size, Case: o})
		}
	}
	spoil := func(family *fault.Family, spoilt func(*Observation) bool) {
		for _, o := range list.Keep(q.observations(), spoilt) {
			// The ways of failing past float16's range are all alike, so that much can be allowed.
			o.spoiltBy, o.Reproduced = family, family == fault.ScoresOverflow
		}
	}
	var dropsAlways, dropsAbove0, ownHead bool
	for _, g := range q.groups {
		if r, always := g.dropsInEval(); r.first != nil {
			dropsAlways, dropsAbove0 = dropsAlways || always, true
			name(fault.DropoutInEval, "dropout", "dropout acts in eval mode: identical tokens come out differently", r.first, r.spread())
		}
		if o := g.hasOwnHead(); o != nil {
			ownHead = true
			name(fault.Untied, "head", "the head has weights of its own: it gives logits when the token embeddings are zero", o, tolerance.Largest(o.Output().Data))
		}
	}
	random := func(o *Observation) bool {
		return dropsAlways || dropsAbove0 && o.Config.Dropout > 0 && !o.Config.Training || ownHead && o.Config.TieWeights
	}

	explained = random
	if o := q.keepsFirstMask(); o != nil {
		name(fault.StateLeak, probe.SelfAttention, "a mask from an earlier call is used in place of the one given", o, o.error())
		explained = func(o *Observation) bool { return random(o) || hasMask(o) }
	} else if r := q.leakingRepeat(random); r.first != nil {
		steady, leaks, err := q.separateLeak()
		if err != nil {
			return false, nil, err
		}
		if !leaks {
			q.unsteady = describeRepeat(r)
			return false, explained, nil
		}
		name(fault.StateLeak, firstPart(q.groups), describeRepeat(r), r.first, r.gap())
		explained = func(o *Observation) bool { return random(o) || !steady[o] }
	}
	if o, dtype := q.computesInHalf(explained); o != nil {
		name(fault.ReducedPrecision, firstPart(q.groups), "a float32 case is computed partly in half precision, which hides any other fault", o, o.error())
		q.result.Causes[len(q.result.Causes)-1].Setting = "dtype=" + dtype
		spoil(fault.ReducedPrecision, differs)
	} else if o, uneven := q.computesInFloat32(explained); o != nil {
		narrow = true
		name(fault.ReducedPrecision, firstPart(q.groups), "a float64 case is computed partly in float32", o, uneven)
	}
	for _, g := range q.groups {
		if o := g.overflowsScores(); o != nil {
			name(fault.ScoresOverflow, g.layers()[0].Scope()+probe.SelfAttention, "q·k overflows float16 before it is scaled", o, math.NaN())
			spoil(fault.ScoresOverflow, func(o *Observation) bool { return o.productOverflows })
		}
		if o := list.First(g.cases, refusesFill); o != nil {
			name(fault.FillOverflow, probe.SelfAttention, "the mask's fill does not fit the dtype, and the block stops", o, math.NaN())
			spoil(fault.FillOverflow, refusesFill)
		}
	}
	bySigns := explained
	return narrow, func(o *Observation) bool { return bySigns(o) || o.spoiltBy != nil }, nil
}

// searchAll searches the first group, and then the others with what it found.
func (q *Inquiry) searchAll(groups []*group) error {
	if len(groups) == 0 {
		return nil
	}
	if q.OwnWeights {
		return q.searchByLayer(groups)
	}
	first := q.search(groups[0], search{forms: fault.Forms}, 1)
	learnt := search{forms: fault.Forms, hints: allChanges(groups[0]), rivals: first.rivals}
	// An unknown fault that one search has failed on will not yield to the same search again.
	share := 1.0
	if len(groups[0].unexplained) > 0 {
		share = 0.3
	}
	share *= min(1, mostGroups/float64(len(groups)))
	return inParallel(q.ctx, groups[1:], func(g *group) error {
		q.search(g, learnt, share)
		return nil
	})
}

// search finds a group's sets: first in the finest precision, and then what each coarser one needs. share is the
// part of a full budget that it gets.
func (q *Inquiry) search(g *group, s search, share float64) search {
	// The budget is about a second, or for larger cases a number of runs within a limit.
	const least, runs, most = 2e8, 5000, 1.5e9
	if s.ctx, s.rivals = q.ctx, slices.Clone(s.rivals); s.scopes == nil {
		s.scopes = suspectScopes(g.layers(), g.ladder)
	}
	s.headWidth = g.template.Config.HeadWidth()
	g.sets, g.unexplained = map[string]fault.Set{}, nil
	for _, dtype := range tolerance.FinestFirst() {
		observations := g.inOrder(dtype)
		if !slices.ContainsFunc(observations, func(o *Observation) bool { return o.Differs && o.counts }) {
			continue
		}
		observations[0].visit(nil)
		s.budget = int(share * min(max(least, runs*float64(observations[0].work)), most))
		if len(g.unexplained) > 0 {
			s.budget = 0
		}
		if s.hints = slices.Concat(s.hints, s.set); tolerance.Of(dtype).Half {
			s.witnesses, s.noise = g.witnesses(observations), 1.5
		}
		s.run(observations)
		g.sets[dtype], g.unexplained = s.set, append(g.unexplained, s.unexplained...)
	}
	return s
}

func allChanges(groups ...*group) fault.Set {
	var all fault.Set
	for _, g := range groups {
		for _, dtype := range tolerance.FinestFirst() {
			all = append(all, g.sets[dtype]...)
		}
	}
	return all
}

// dropSpareFamilies tries to do without each family, using only the others that were found. Groups are
// searched apart, so two may have settled on different names for one thing.
func (q *Inquiry) dropSpareFamilies(groups []*group) {
	for _, cause := range allChanges(groups...).Causes() {
		inFamily := func(c fault.Change) bool { return c.Form.Family == cause.Family }
		others := search{hints: allChanges(groups...).Without(inFamily)}
		others.forms = list.Keep(fault.Forms, func(form *fault.Form) bool { return others.knows(form.Family) })
		trials := make([]group, len(groups))
		spare := len(others.hints) > 0
		for i, g := range groups {
			if trials[i] = *g; spare && slices.ContainsFunc(allChanges(g), inFamily) {
				others.giveUp = true
				q.search(&trials[i], others, 0.05)
				spare = len(trials[i].unexplained) == 0 && trials[i].matchesAsWellAs(g)
			}
		}
		for i, g := range groups {
			if spare {
				*g = trials[i]
			}
		}
	}
}

// matchesAsWellAs reports whether g's sets leave no more rows or shapes open than another's do.
func (g *group) matchesAsWellAs(other *group) bool {
	for dtype, set := range other.sets {
		for _, o := range g.inOrder(dtype) {
			if o.thorough(g.sets[dtype]).quality(o.leeway()) < o.thorough(set).quality(o.leeway()) {
				return false
			}
		}
	}
	return true
}

// settle proves the set on each failing case. Where that reproduces the output, it goes on to the gradients.
func (g *group) settle() error {
	for _, o := range g.counted() {
		if !o.Differs || slices.Contains(g.unexplained, o) {
			continue
		}
		o.Changes = g.sets[o.Config.DType].Only(o.reachedBy)
		switch t, proved := o.prove(o.Changes); {
		case t.quality(1) == missed && o.barelyMisses(o.Changes):
		case t.quality(1) == missed:
			g.unexplained = append(g.unexplained, o)
		case proved:
			o.Reproduced, o.MatchedTo, o.MatchedWithin = true, t.worst, t.threshold
			if err := g.settleGradients(o); err != nil {
				return err
			}
		}
	}
	return nil
}

// settleGradients compares what comes after the output, under the changes that reproduce that.
func (g *group) settleGradients(o *Observation) error {
	if !slices.ContainsFunc(o.Want, func(e suite.Expected) bool { return !e.IsStage() && e.Name != suite.Output }) {
		return nil
	}
	wrong, err := o.wrongUnder(o.Changes)
	if wrong == "" || err != nil {
		return err
	}
	sites := o.visit(o.Changes)
	for _, form := range fault.Forms {
		for _, site := range sites {
			if c := (fault.Change{Form: form, Site: site}); form.Sign == fault.ByGradients && form.AppliesAt(site) {
				if still, err := o.wrongUnder(o.Changes.With(c)); still == "" && err == nil {
					o.Changes, g.sets[o.Config.DType] = o.Changes.With(c), g.sets[o.Config.DType].With(c)
					return nil
				}
			}
		}
	}
	o.Reproduced, o.wrongGradient = false, wrong
	g.unexplained = append(g.unexplained, o)
	return nil
}

// wrongUnder returns the first tensor after the output, in backward order, that the changes do not reproduce.
func (o *Observation) wrongUnder(set fault.Set) (string, error) {
	expected := o.Want
	if len(set) > 0 || o.narrow {
		if forward, err := spec.Run(o.model(), spec.Options{Change: set.Apply}); err != nil || forward.Emptied {
			return "", err
		}
		var err error
		if expected, err = spec.Expect(o.model(), spec.Options{Change: set.Apply, Gradients: true}, false); err != nil {
			return "", err
		}
		expected = list.Keep(expected, func(e suite.Expected) bool { return o.want(e.Name).Name != "" })
	}
	return o.firstWrong(list.Drop(expected, isOutput)), nil
}

// reproducedCauses sorts the changes of all groups under their ids.
func reproducedCauses(groups []*group) []Cause {
	var causes []Cause
	for _, found := range fault.Set(nil).With(allChanges(groups...)...).Causes() {
		cause := Cause{Cause: found, Size: math.NaN()}
		// A change that reaches no failing case only keeps another from showing where the block is right.
		if cause.illustrate(groups); cause.Case != nil {
			causes = append(causes, cause)
		}
	}
	return causes
}

// illustrate finds where the cause first shows, and the first failing case that it alone would change.
func (c *Cause) illustrate(groups []*group) {
	for _, g := range groups {
		for _, dtype := range tolerance.FinestFirst() {
			set := g.sets[dtype].Only(c.Changes.Holds)
			observations := slices.DeleteFunc(g.inOrder(dtype), func(o *Observation) bool {
				return !o.Differs || !slices.ContainsFunc(set, o.reachedBy)
			})
			slices.SortStableFunc(observations, func(a, b *Observation) int { return rankAsExample(a) - rankAsExample(b) })
			for _, o := range observations {
				size := o.effectOf(set)
				shows := !(size <= o.Threshold())
				if o.Config.IsHalf() { // one element's threshold says little
					shows = o.quick(g.sets[dtype].Without(set.Holds)).excess > 1
				}
				if c.Case == nil || shows {
					c.Case, c.Size, c.Stage = o, size, firstStage(o, c.Changes)
				}
				if shows {
					return
				}
			}
		}
	}
}

// rankAsExample puts a user's case before one of ours that counts, and that before the rest.
func rankAsExample(o *Observation) int {
	switch {
	case o.counts && o.Group != probe.ProbeGroup && o.Group != probe.ExtremeGroup:
		return 0
	case o.counts:
		return 1
	}
	return 2
}

// effectOf returns how far some changes move the output. It is NaN if they end in NaN or a misfit.
func (o *Observation) effectOf(set fault.Set) float64 {
	if sign := set[0].Form.Sign; sign != fault.ByNumbers && sign != fault.ByRows {
		if t := o.quick(o.Changes.Without(set.Holds)); len(o.Changes) == 0 || t.excess > 1 {
			return t.worst
		}
		return 0
	}
	if gap := o.gapBetween(set, nil); finite(gap) {
		return gap
	}
	return math.NaN()
}

// firstStage returns the first submodule that some changes reach in a case.
func firstStage(o *Observation, set fault.Set) string {
	for _, site := range o.visit(set) {
		if index := slices.IndexFunc(set, func(c fault.Change) bool { return c.Reaches(site) }); index >= 0 {
			return site.Scope + set[index].Stage()
		}
	}
	return set[0].Stage()
}
