package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

func driftSections(d *conformance.Drift, room room) []section {
	changes := section{Title: "Changes", Leads: true}
	for _, b := range d.Boundaries {
		changes.Cards = append(changes.Cards, boundary(b, room))
	}
	unusable := section{Title: "Skipped versions"}
	for _, v := range d.Versions {
		unusable.Fields = append(unusable.Fields, fields(field{Label: v.Version, Text: v.Skipped})...)
	}
	return []section{changes, matrix(d, room), unusable}
}

func boundary(b conformance.Boundary, room room) card {
	c := card{Tone: toneOf(b.Kind), Title: b.LastGood + " → " + b.FirstBad, Tags: []string{b.Kind}, Lead: b.Summary}
	if b.Stage != "" {
		c.Tags = append(c.Tags, "at "+b.Stage)
	}
	cases := b.Case
	if len(b.Cases) > 1 {
		cases += " and " + count(len(b.Cases)-1, "other")
	}
	var environment []string
	for _, change := range b.Environment {
		environment = append(environment, fmt.Sprintf("%s %s → %s", change.Name, change.Good, change.Bad))
	}
	c.Fields = fields(
		field{Label: "Cases", Text: cases},
		field{Label: "Untested", Text: strings.Join(b.Untested, ", ")},
		field{Label: "Also changed", Text: strings.Join(environment, "; ")},
	)
	if script := b.Reproducer; script != nil {
		c.Fields = append(c.Fields, fields(field{Label: "Reproducer", Text: script.File, Code: true})...)
		if room.detail || script.File == "" {
			c.Fields = append(c.Fields, field{Label: "Script", Text: strings.TrimSpace(script.Script), Code: true, Folded: true})
		}
		c.Fields = append(c.Fields, fields(
			field{Label: b.LastGood + " prints", Text: script.GoodPrints, Code: true},
			field{Label: b.FirstBad + " prints", Text: script.BadPrints, Code: true},
		)...)
	}
	return c
}

// matrix marks a cell that differs from the one on its left, so that it reads without colour too.
// On a screen, versions between which nothing changed share a column.
func matrix(d *conformance.Drift, room room) section {
	s := section{Title: "Versions", Leads: true, Table: &table{Columns: []column{{Title: "cases"}}}}
	rows := changedFirst(d.Matrix, room)
	for _, row := range rows {
		s.Table.Rows = append(s.Table.Rows, cells(row.Group))
	}
	marks := map[string]string{conformance.DriftBehaviour: "→ ", conformance.DriftRounding: "≈ ", conformance.DriftUnstable: "? "}
	first := ""
	for i, v := range d.Versions {
		differs := func(row conformance.DriftRow) bool {
			return row.Cells[i].Status != conformance.DriftSame || row.Cells[i].Text != row.Cells[i-1].Text
		}
		if i > 0 && !room.detail && !slices.ContainsFunc(rows, differs) {
			s.Table.Columns[len(s.Table.Columns)-1].Title = first + "–" + v.Version
			continue
		}
		first, s.Table.Columns = v.Version, append(s.Table.Columns, column{Title: v.Version})
		for n, row := range rows {
			c := row.Cells[i]
			s.Table.Rows[n] = append(s.Table.Rows[n], cell{marks[c.Status] + c.Text, toneOf(c.Status)})
			if marks[c.Status] != "" {
				s.More = "→ behaviour changed here, ≈ rounding changed here, ? the version disagrees with itself"
			}
		}
	}
	return s
}

// changedFirst puts the groups that changed on top. On a screen, the others share a row if they fared alike.
func changedFirst(rows []conformance.DriftRow, room room) []conformance.DriftRow {
	var changed, steady []conformance.DriftRow
	var alike []int
	for _, row := range rows {
		i := slices.IndexFunc(steady, func(other conformance.DriftRow) bool { return slices.Equal(other.Cells, row.Cells) })
		switch {
		case slices.ContainsFunc(row.Cells, func(c conformance.DriftCell) bool { return toneOf(c.Status) != quiet }):
			changed = append(changed, row)
		case i < 0 || room.detail:
			steady, alike = append(steady, row), append(alike, 0)
		default:
			alike[i]++
		}
	}
	for i, others := range alike {
		if others > 0 {
			steady[i].Group += " and " + count(others, "other")
		}
	}
	return append(changed, steady...)
}
