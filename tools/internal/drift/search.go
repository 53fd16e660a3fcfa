package drift

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// purpose is what a trial is for, which decides how much it records.
type purpose int

const (
	measuring purpose = iota // results, with their rounding errors
	repeating                // results alone
	tracing                  // results and stages, with their rounding errors
)

// column is what one version gave.
type column struct {
	unusable error
	outcomes []*outcome // of the first trial
	noise    []level    // the largest difference between two trials
	repeats  []int      // how many trials followed the first
	staged   []*outcome // of a later trial that recorded stages; nil where there was none
}

// span is a change in one case between two versions, with no usable outcome between them.
type span struct {
	index     int // of the case
	good, bad int
	// from is the version that the change is measured from. It is good, unless several steps that each
	// stayed within the threshold added up.
	from int
	change
}

// find returns the changes, each narrowed as far as the usable versions allow and seen again on both sides.
func (b *bisection) find(ctx context.Context) ([]span, error) {
	ends := []int{0, len(b.columns) - 1}
	for {
		for _, end := range ends {
			if column := b.columns[end]; column != nil && column.unusable != nil && ctx.Err() == nil {
				name := b.sides[end].name()
				return nil, fmt.Errorf("cannot run %s, and without both ends there is nothing to compare: %w", name, column.unusable)
			}
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		spans := b.spans()
		if version := b.next(ends, spans); version >= 0 {
			b.visit(ctx, version)
		} else if !b.confirm(ctx, spans) {
			return spans, nil
		}
	}
}

// next chooses the version to visit, or -1. The choice never depends on what is cached, so that a second run
// asks for the same versions.
func (b *bisection) next(ends []int, spans []span) int {
	for _, end := range ends {
		if b.columns[end] == nil {
			return end
		}
	}
	if b.All {
		return slices.Index(b.columns, nil)
	}
	for _, span := range spans {
		var untried []int
		for version := span.good + 1; version < span.bad; version++ {
			if b.columns[version] == nil {
				untried = append(untried, version)
			}
		}
		if len(untried) > 0 {
			return untried[len(untried)/2]
		}
	}
	return -1
}

// visit runs every case, and repeats those that agree with neither neighbour, before noise can send the
// search after further installs. The ends repeat everything.
func (b *bisection) visit(ctx context.Context, version int) {
	cases := make([]int, len(b.subjects))
	column := &column{noise: make([]level, len(cases)), repeats: make([]int, len(cases)), staged: make([]*outcome, len(cases))}
	b.columns[version] = column
	for i := range cases {
		cases[i] = i
	}
	if column.outcomes, column.unusable = b.run(ctx, version, cases, measuring); column.unusable != nil {
		return
	}
	if version > 0 && version < len(b.columns)-1 {
		cases = slices.DeleteFunc(cases, func(index int) bool { return b.agreesWithNeighbour(index, version) })
	}
	for trial := 1; trial < b.Trials && len(cases) > 0; trial++ {
		b.repeat(ctx, version, cases, repeating)
	}
}

func (b *bisection) agreesWithNeighbour(index, version int) bool {
	known := b.known(index, b.sought)
	at := slices.Index(known, version)
	return at < 0 || // the version skipped the case
		at > 0 && b.compare(index, known[at-1], version).level < b.sought ||
		at < len(known)-1 && b.compare(index, version, known[at+1]).level < b.sought
}

func (b *bisection) repeat(ctx context.Context, version int, cases []int, why purpose) {
	column := b.columns[version]
	if column.unusable != nil {
		return
	}
	outcomes, err := b.run(ctx, version, cases, why)
	if err != nil {
		column.unusable = fmt.Errorf("it ran once, and then failed: %w", err)
		return
	}
	for i, index := range cases {
		column.noise[index] = max(column.noise[index], compareTrials(column.outcomes[index], outcomes[i]).level)
		column.repeats[index]++
		if why == tracing {
			column.staged[index] = outcomes[i]
		}
	}
}

// confirm runs the changed cases again on both sides, first with their stages, and reports whether there
// was anything to run. It is done when each side has had one trial more than it takes to be believed.
// A side that does not repeat itself drops out, and the search goes on around it.
func (b *bisection) confirm(ctx context.Context, spans []span) bool {
	for _, why := range []purpose{tracing, repeating} {
		pending := map[int][]int{}
		for _, span := range spans {
			for _, version := range []int{span.from, span.good, span.bad} {
				column := b.columns[version]
				due := column.staged[span.index] == nil || why == repeating && column.repeats[span.index] < b.Trials
				if due && !slices.Contains(pending[version], span.index) {
					pending[version] = append(pending[version], span.index)
				}
			}
		}
		for _, version := range slices.Sorted(maps.Keys(pending)) {
			b.repeat(ctx, version, pending[version], why)
		}
		if len(pending) > 0 {
			return true
		}
	}
	return false
}

// known lists the versions whose outcome for a case is steady enough to show a difference of that level.
func (b *bisection) known(index int, sought level) []int {
	var versions []int
	for version, column := range b.columns {
		if column != nil && column.unusable == nil && column.outcomes[index].skipped == "" && column.noise[index] < sought {
			versions = append(versions, version)
		}
	}
	return versions
}

func (b *bisection) compare(index, older, newer int) change {
	key := [3]int{index, older, newer}
	if _, done := b.compared[key]; !done {
		b.compared[key] = compare(b.columns[older].outcomes[index], b.columns[newer].outcomes[index])
	}
	return b.compared[key]
}

// spans lists the changes that the visits so far show, by case and then oldest first.
func (b *bisection) spans() []span {
	var spans []span
	for index := range b.subjects {
		changed := b.behaviourSpans(index)
		spans = append(spans, changed...)
		if b.sought != rounding {
			continue
		}
		known := b.known(index, rounding)
		for i := 1; i < len(known); i++ {
			good, bad := known[i-1], known[i]
			change := b.compare(index, good, bad)
			if change.level == rounding && !slices.ContainsFunc(changed, func(other span) bool { return other.bad == bad }) {
				spans = append(spans, span{index, good, bad, good, change})
			}
		}
	}
	return spans
}

// behaviourSpans also compares each version with the first since the last change. Agreement within a
// threshold is not transitive, and ends that differ must never come out as no change.
func (b *bisection) behaviourSpans(index int) []span {
	var spans []span
	known := b.known(index, behaviour)
	for first, i := 0, 1; i < len(known); i++ {
		for _, from := range []int{known[i-1], known[first]} {
			if change := b.compare(index, from, known[i]); change.level == behaviour {
				spans = append(spans, span{index, known[i-1], known[i], from, change})
				first = i
				break
			}
		}
	}
	return spans
}
