package drift

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

func (b *bisection) report(ctx context.Context, spans []span) (*conformance.Report, error) {
	drift := conformance.Drift{Boundaries: []conformance.Boundary{}}
	for _, cause := range b.causes(spans) {
		boundary, err := b.boundary(ctx, cause)
		if err != nil {
			return nil, err
		}
		drift.Boundaries = append(drift.Boundaries, boundary)
	}
	drift.Versions, drift.Matrix = b.matrix(spans)
	for _, side := range b.sides {
		if side.installed {
			drift.Installs++
		}
	}

	oldest, newest := b.sides[0].name(), b.sides[len(b.sides)-1].name()
	report := &conformance.Report{Subject: "PyTorch " + newest, Reference: "PyTorch " + oldest, Notes: b.notes()}
	undecided := b.tally(report, spans)
	switch {
	case len(drift.Boundaries) > 0:
		first := drift.Boundaries[0]
		drift.LastGood, drift.FirstBad, drift.Kind, drift.Stage = first.LastGood, first.FirstBad, first.Kind, first.Stage
		report.Verdict = conformance.VerdictFail
		drift.Conclusion = fmt.Sprintf("%s from %s to %s. The first is a change of %s from %s to %s, at %s.",
			count(len(drift.Boundaries), "change"), oldest, newest, first.Kind, first.LastGood, first.FirstBad, first.Stage)
	case undecided > 0:
		report.Verdict = conformance.VerdictError
		report.Error = fmt.Sprintf("%s did not give the same result twice in one version, so a change cannot be told from noise",
			count(undecided, "case"))
	case report.Passed == 0:
		report.Verdict = conformance.VerdictError
		first := b.columns[len(b.sides)-1].outcomes[0]
		report.Error = "no case gave a result to compare: " + cmp.Or(first.raised, first.skipped, b.columns[0].outcomes[0].skipped)
	default:
		report.Verdict = conformance.VerdictPass
		drift.Conclusion = fmt.Sprintf("No change of %s from %s to %s in %s.", soughtWords[b.sought], oldest, newest, count(report.Passed, "case"))
		if slices.Contains(b.columns, nil) {
			report.Notes = append(report.Notes, "The ends agree, so the versions between were not run. --all also finds a change that was undone.")
		}
	}
	if report.Error != "" {
		drift.Conclusion = "Cannot tell: " + report.Error + "."
	}
	report.Drift = drift
	return report, nil
}

var soughtWords = map[level]string{behaviour: "behaviour", rounding: "behaviour or rounding"}

// tally counts the cases, and returns how many were left undecided by noise at an end.
func (b *bisection) tally(report *conformance.Report, spans []span) (undecided int) {
	first, last := b.columns[0], b.columns[len(b.columns)-1]
	for index := range b.subjects {
		switch {
		case slices.ContainsFunc(spans, func(span span) bool { return span.index == index }):
			report.Failed++
		case max(first.noise[index], last.noise[index]) >= b.sought:
			undecided++
			report.Skipped++
		case len(first.outcomes[index].results) == 0 || len(last.outcomes[index].results) == 0:
			report.Skipped++
		default:
			report.Passed++
		}
	}
	return undecided
}

// notes says which cases were left out of the comparison, and why.
func (b *bisection) notes() []string {
	var reasons []string
	cases := map[string][]string{}
	add := func(reason string, index int) {
		if cases[reason] == nil {
			reasons = append(reasons, reason)
		}
		cases[reason] = append(cases[reason], b.subjects[index].name)
	}
	first, last := b.columns[0], b.columns[len(b.columns)-1]
	for index := range b.subjects {
		if skipped := cmp.Or(first.outcomes[index].skipped, last.outcomes[index].skipped); skipped != "" {
			add("Skipped: "+skipped, index)
		} else if raised := last.outcomes[index].raised; raised != "" && first.outcomes[index].raised != "" {
			add("Both ends raise an error: "+raised, index)
		}
		for version, column := range b.columns {
			if column != nil && column.unusable == nil && column.noise[index] >= b.sought {
				add(b.sides[version].name()+" did not give the same result twice, and was left out", index)
			}
		}
	}
	notes := make([]string, len(reasons))
	for i, reason := range reasons {
		names := cases[reason]
		notes[i] = fmt.Sprintf("%s (%s", strings.TrimRight(reason, ". "), names[0])
		if len(names) > 1 {
			notes[i] += " and " + count(len(names)-1, "other case")
		}
		notes[i] += ")."
	}
	return notes
}

func (b *bisection) boundary(ctx context.Context, c *cause) (conformance.Boundary, error) {
	good, bad := b.sides[c.good], b.sides[c.bad]
	example := slices.MinFunc(c.effects, func(x, y effect) int {
		return slices.Compare(awkwardness(b.subjects[x.index].stored, x), awkwardness(b.subjects[y.index].stored, y))
	})
	boundary := conformance.Boundary{
		LastGood: good.name(), FirstBad: bad.name(), Kind: c.level.String(), Stage: example.stage, Summary: example.summary(),
		Case: b.subjects[example.index].name, MaxDiff: example.maxDiff, Threshold: example.threshold,
		Environment: environmentChanges(good, bad),
	}
	for _, side := range b.sides[c.good+1 : c.bad] {
		boundary.Untested = append(boundary.Untested, side.name())
	}
	for _, effect := range c.effects {
		boundary.Cases = append(boundary.Cases, b.subjects[effect.index].name)
	}
	var err error
	if stored := b.subjects[example.index].stored; stored != nil && canReproduce(stored.Config) {
		boundary.Reproducer, err = b.reproduce(ctx, stored, example)
	}
	return boundary, err
}

func environmentChanges(good, bad *side) []conformance.EnvironmentChange {
	var changes []conformance.EnvironmentChange
	if good.name() == bad.name() { // then only this tells the reader which is which
		changes = append(changes, conformance.EnvironmentChange{Name: "interpreter", Good: good.python, Bad: bad.python})
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(good.facts)), maps.Keys(bad.facts))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if name != "PyTorch" && good.facts[name] != bad.facts[name] {
			changes = append(changes, conformance.EnvironmentChange{
				Name: name, Good: cmp.Or(good.facts[name], "none"), Bad: cmp.Or(bad.facts[name], "none"),
			})
		}
	}
	return changes
}

// matrix has a column for each version that was visited, and a row for each group of cases.
func (b *bisection) matrix(spans []span) ([]conformance.DriftVersion, []conformance.DriftRow) {
	var rows []conformance.DriftRow
	members := map[string][]int{}
	for index, subject := range b.subjects {
		if members[subject.group] == nil {
			rows = append(rows, conformance.DriftRow{Group: subject.group})
		}
		members[subject.group] = append(members[subject.group], index)
	}

	var versions []conformance.DriftVersion
	for version, column := range b.columns {
		if column == nil {
			continue
		}
		side := b.sides[version]
		entry := conformance.DriftVersion{Version: side.name(), Python: side.python, Environment: side.facts}
		if column.unusable != nil {
			entry.Skipped = strings.Join(strings.Fields(column.unusable.Error()), " ") // an installer's reason is in its last lines
		}
		versions = append(versions, entry)

		changed := make([]level, len(b.subjects))
		for _, span := range spans {
			if span.bad == version {
				changed[span.index] = max(changed[span.index], span.level)
			}
		}
		for i, row := range rows {
			rows[i].Cells = append(rows[i].Cells, column.cell(members[row.Group], changed, b.sought))
		}
	}
	return versions, rows
}

// cell sums up some of the column's cases. changed says how each case differs from the version before.
func (c *column) cell(cases []int, changed []level, sought level) conformance.DriftCell {
	if c.unusable != nil {
		return conformance.DriftCell{Status: conformance.DriftSkipped, Text: "skipped"}
	}
	largest, unstable := same, false
	var words []string
	for _, index := range cases {
		largest = max(largest, changed[index])
		word := c.outcomes[index].word()
		if c.noise[index] >= sought {
			word, unstable = "unstable", true
		}
		if word != "ok" && !slices.Contains(words, word) {
			words = append(words, word)
		}
	}
	slices.Sort(words)
	cell := conformance.DriftCell{Status: largest.String(), Text: cmp.Or(strings.Join(words, ", "), "ok")}
	if unstable && largest == same {
		cell.Status = conformance.DriftUnstable
	}
	return cell
}

func (o *outcome) word() string {
	switch {
	case o.skipped != "":
		return "skipped"
	case o.raised != "":
		return "raises"
	case o.hasNaN():
		return "NaN"
	case o.wrong():
		return "wrong"
	default:
		return "ok"
	}
}
