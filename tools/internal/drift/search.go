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

// search visits as few versions as it can. Each visit runs every case, so one install narrows all the
// changes at once, and a change that is undone later is followed up as soon as any visit falls inside it.
type search struct {
	runner *bisection
	cases  int
	sought level // the smallest difference that counts
	trials int   // how often an outcome that no neighbour shares is computed before it is believed

	columns  []*column // by version; nil until visited
	compared map[[3]int]change
}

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

func newSearch(r *bisection, versions, cases int, sought level, trials int) *search {
	return &search{
		runner: r, cases: cases, sought: sought, trials: trials,
		columns: make([]*column, versions), compared: map[[3]int]change{},
	}
}

// find returns the changes, each narrowed as far as the usable versions allow and seen again on both sides.
func (s *search) find(ctx context.Context, all bool) ([]span, error) {
	ends := []int{0, len(s.columns) - 1}
	for {
		for _, end := range ends {
			if column := s.columns[end]; column != nil && column.unusable != nil && ctx.Err() == nil {
				name := s.runner.sides[end].name()
				return nil, fmt.Errorf("cannot run %s, and without both ends there is nothing to compare: %w", name, column.unusable)
			}
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		spans := s.spans()
		if version, found := s.next(ends, spans, all); found {
			s.visit(ctx, version)
		} else if !s.confirm(ctx, spans) {
			return spans, nil
		}
	}
}

// next chooses the version to visit. The choice never depends on what is cached, so that a second run
// asks for the same versions.
func (s *search) next(ends []int, spans []span, all bool) (version int, found bool) {
	for _, end := range ends {
		if s.columns[end] == nil {
			return end, true
		}
	}
	if all {
		version = slices.Index(s.columns, nil)
		return version, version >= 0
	}
	for _, span := range spans {
		var untried []int
		for version := span.good + 1; version < span.bad; version++ {
			if s.columns[version] == nil {
				untried = append(untried, version)
			}
		}
		if len(untried) > 0 {
			return untried[len(untried)/2], true
		}
	}
	return 0, false
}

// visit runs every case, and repeats those that agree with neither neighbour, before noise can send the
// search after further installs. The ends repeat everything.
func (s *search) visit(ctx context.Context, version int) {
	column := &column{noise: make([]level, s.cases), repeats: make([]int, s.cases), staged: make([]*outcome, s.cases)}
	s.columns[version] = column
	cases := make([]int, s.cases)
	for i := range cases {
		cases[i] = i
	}
	if column.outcomes, column.unusable = s.runner.run(ctx, version, cases, measuring); column.unusable != nil {
		return
	}
	if version > 0 && version < len(s.columns)-1 {
		cases = slices.DeleteFunc(cases, func(index int) bool { return s.agreesWithNeighbour(index, version) })
	}
	for trial := 1; trial < s.trials && len(cases) > 0; trial++ {
		s.repeat(ctx, version, cases, repeating)
	}
}

func (s *search) agreesWithNeighbour(index, version int) bool {
	known := s.known(index, s.sought)
	at := slices.Index(known, version)
	return at < 0 || // the version skipped the case
		at > 0 && s.compare(index, known[at-1], version).level < s.sought ||
		at < len(known)-1 && s.compare(index, version, known[at+1]).level < s.sought
}

func (s *search) repeat(ctx context.Context, version int, cases []int, why purpose) {
	column := s.columns[version]
	if column.unusable != nil {
		return
	}
	outcomes, err := s.runner.run(ctx, version, cases, why)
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
func (s *search) confirm(ctx context.Context, spans []span) bool {
	for _, why := range []purpose{tracing, repeating} {
		pending := map[int][]int{}
		for _, span := range spans {
			for _, version := range []int{span.from, span.good, span.bad} {
				column := s.columns[version]
				due := column.staged[span.index] == nil || why == repeating && column.repeats[span.index] < s.trials
				if due && !slices.Contains(pending[version], span.index) {
					pending[version] = append(pending[version], span.index)
				}
			}
		}
		for _, version := range slices.Sorted(maps.Keys(pending)) {
			s.repeat(ctx, version, pending[version], why)
		}
		if len(pending) > 0 {
			return true
		}
	}
	return false
}

// known lists the versions whose outcome for a case is steady enough to show a difference of that level.
func (s *search) known(index int, sought level) []int {
	var versions []int
	for version, column := range s.columns {
		if column != nil && column.unusable == nil && column.outcomes[index].skipped == "" && column.noise[index] < sought {
			versions = append(versions, version)
		}
	}
	return versions
}

func (s *search) compare(index, older, newer int) change {
	key := [3]int{index, older, newer}
	if _, done := s.compared[key]; !done {
		s.compared[key] = compare(s.columns[older].outcomes[index], s.columns[newer].outcomes[index])
	}
	return s.compared[key]
}

// spans lists the changes that the visits so far show, by case and then oldest first.
func (s *search) spans() []span {
	var spans []span
	for index := range s.cases {
		changed := s.behaviourSpans(index)
		spans = append(spans, changed...)
		if s.sought != rounding {
			continue
		}
		known := s.known(index, rounding)
		for i := 1; i < len(known); i++ {
			good, bad := known[i-1], known[i]
			change := s.compare(index, good, bad)
			if change.level == rounding && !slices.ContainsFunc(changed, func(other span) bool { return other.bad == bad }) {
				spans = append(spans, span{index, good, bad, good, change})
			}
		}
	}
	return spans
}

// behaviourSpans also compares each version with the first since the last change. Agreement within a
// threshold is not transitive, and ends that differ must never come out as no change.
func (s *search) behaviourSpans(index int) []span {
	var spans []span
	known := s.known(index, behaviour)
	for first, i := 0, 1; i < len(known); i++ {
		for _, from := range []int{known[i-1], known[first]} {
			if change := s.compare(index, from, known[i]); change.level == behaviour {
				spans = append(spans, span{index, known[i-1], known[i], from, change})
				first = i
				break
			}
		}
	}
	return spans
}
