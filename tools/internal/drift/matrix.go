package drift

import (
	"cmp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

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
