package report

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/arch"
)

func reviewHeadline(r *conformance.Report) string {
	var causes, allowed []string
	for _, f := range r.Findings {
		if f.Allowed {
			allowed = append(allowed, f.ID)
		} else {
			causes = append(causes, f.ID)
		}
	}
	reference := "PyTorch"
	if r.Design != nil && r.Design.Name != "" {
		reference = r.Design.Name
	}
	claim := "Equals " + reference
	switch {
	case r.Verdict != conformance.VerdictPass && len(causes) > 0:
		claim = "Differs from " + reference + ": " + strings.Join(causes, ", ")
	case r.Verdict != conformance.VerdictPass:
		claim = "Differs from " + reference
	case len(allowed) > 0:
		claim += " but for " + strings.Join(allowed, ", ")
	}
	if r.Verdict == conformance.VerdictPass && r.Precision != "" {
		claim += ", with " + r.Precision
	}
	if r.Verdict == conformance.VerdictPass && r.Scope != nil && len(r.Scope.Limits) > 0 {
		shown, more := r.Scope.Limits, ""
		if len(shown) > 3 {
			shown, more = shown[:3], fmt.Sprintf(" and %d more", len(shown)-3)
		}
		claim += " within its limits, which leave out " + strings.Join(shown, ", ") + more
	}
	return claim + " (" + tally(r) + ")"
}

func reviewSections(r *conformance.Report, room room) []section {
	causes := section{Title: "Causes", Leads: true, Fields: fields(
		field{Label: "Proof", Text: r.Proof},
		field{Label: "Never read", Text: neverRead(r.Cases, room)},
	)}
	if len(r.Findings) == 0 {
		causes.Title = ""
	}
	for _, f := range r.Findings {
		causes.Cards = append(causes.Cards, finding(f))
	}
	sections := []section{causes, errorByLayer(r.ErrorByLayer, room), stepMap(r.Steps, room), checklist(r.Checklist, room), reviewFailures(r, room), skips(r.Skips, room), module(r, room)}
	if room.detail {
		sections = append(sections, groups(r.Groups))
	}
	return sections
}

// reviewFailures lets the findings stand for the cases that they explain, on a screen. What is left worth its lines
// is a case that ended in an error, or else the one case that nothing explains.
func reviewFailures(r *conformance.Report, room room) section {
	if room.detail {
		// The cases of one cause look alike, so one for each will do, and one of another group.
		return failures(r.Cases, min(room.failures, len(r.Findings)+1), r.Findings...)
	}
	errored := slices.DeleteFunc(slices.Clone(r.Cases), func(c conformance.CaseResult) bool { return c.Message == "" })
	unexplained := slices.DeleteFunc(slices.Clone(r.Findings), func(f conformance.Finding) bool { return f.ID != conformance.Unexplained })
	s := failures(errored, room.failures)
	if len(s.Cards) == 0 && (len(unexplained) > 0 || len(r.Findings) == 0) {
		return failures(r.Cases, 1, unexplained...)
	}
	return s
}

// neverRead lists the weights that a block left alone in some case, which is often the whole story.
func neverRead(cases []conformance.CaseResult, room room) string {
	var names []string
	for _, c := range cases {
		names = append(names, c.Unread...)
	}
	slices.Sort(names)
	names, more := clip(slices.Compact(names), room.rows/4, "weight")
	return strings.TrimSpace(strings.Join(names, ", ") + " " + more)
}

func finding(f conformance.Finding) card {
	c := card{Tone: bad, Title: f.ID, Lead: f.Summary}
	if f.Kind == conformance.KindDesignChoice {
		c.Tone = warn
	}
	if f.Stage != "" {
		c.Tags = append(c.Tags, "at "+f.Stage)
	}
	if f.Kind != conformance.KindUnknown {
		c.Tags = append(c.Tags, f.Kind)
	}
	if f.Size > 0 && !math.IsInf(float64(f.Size), 0) {
		c.Tags = append(c.Tags, "moves the output by "+size(f.Size))
	}
	if f.Allowed {
		c.Tone, c.Tags = quiet, append(c.Tags, "allowed")
	}
	c.Fields = fields(sourceLine("Yours", f.Source), sourceLine("Reference", f.ReferenceSource), field{Label: "Why", Text: f.Explanation}, field{Label: "Fix", Text: f.Fix})
	if f.ID == conformance.Unexplained && !strings.Contains(f.Fix, f.Case) {
		c.Fields = append(c.Fields, field{Label: "Smallest case", Text: f.Case})
	}
	return c
}

// sourceLine gives a place as an editor takes it, and then its text.
func sourceLine(label string, at arch.Origin) field {
	if at.File == "" {
		return field{Label: label, Text: inline(at.Node), Code: true}
	}
	return field{Label: label, Text: strings.TrimSpace(fmt.Sprintf("%s:%d  %s", filepath.Base(at.File), at.Line, at.Text)), Code: true}
}

func checklist(lines []conformance.ChecklistLine, room room) section {
	t := &table{}
	for _, line := range lines {
		row := []cell{{line.Status, toneOf(line.Status)}, {line.Claim, plain}, {line.Measurement, quiet}}
		if !room.detail { // three columns are too wide for a terminal
			row = append(row[:1], cell{line.Claim + ": " + line.Measurement, plain})
		}
		t.Columns, t.Rows = make([]column, len(row)), append(t.Rows, row)
	}
	return section{Title: "Checklist", Leads: true, Table: t}
}

// module shows what a PyTorch class was found to be.
func module(r *conformance.Report, room room) section {
	d := &r.Diagnosis
	s := section{
		Title:  "Your class",
		Table:  &table{Columns: []column{{Title: "the reference's weight"}, {Title: "yours"}}},
		Fields: fields(field{Label: "Built as", Text: d.Built, Code: true}, field{Label: "Nearest", Text: d.Constructor, Code: true}),
	}
	if d.Design != nil {
		s.Fields = append(s.Fields, fields(field{Label: "As settings", Text: d.Design.Set, Code: true})...)
	}
	roles := d.WeightMap
	if !room.detail && !room.weights && r.Verdict == conformance.VerdictPass {
		roles = slices.DeleteFunc(slices.Clone(roles), func(role conformance.WeightRole) bool { return !role.Surprising })
	}
	if !room.detail {
		roles = pairUp(roles)
	}
	roles, s.More = clip(roles, room.rows/2, "weight")
	for _, role := range roles {
		s.Table.Rows = append(s.Table.Rows, cells(role.Name, role.Source))
	}
	return s
}

// pairUp puts a weight and its bias on one line, where they come from the same place.
func pairUp(roles []conformance.WeightRole) (paired []conformance.WeightRole) {
	rename := func(role conformance.WeightRole, to string) conformance.WeightRole {
		return conformance.WeightRole{
			Name: strings.ReplaceAll(role.Name, "weight", to), Source: strings.ReplaceAll(role.Source, "weight", to),
		}
	}
	merged := map[conformance.WeightRole]bool{}
	for _, role := range roles {
		if bias := rename(role, "bias"); bias != role && slices.Contains(roles, bias) {
			merged[bias], role = true, rename(role, "*")
		}
		paired = append(paired, role)
	}
	return slices.DeleteFunc(paired, func(role conformance.WeightRole) bool { return merged[role] })
}

// errorByLayer shows where a quantised file loses its precision.
func errorByLayer(layers []conformance.LayerError, room room) section {
	const barWidth = 24
	t := &table{Columns: []column{{Title: "layer"}, {Title: "relative error", Number: true}, {}}}
	largest := 0.0
	for _, layer := range layers {
		if !math.IsInf(float64(layer.Error), 0) {
			largest = max(largest, float64(layer.Error))
		}
	}
	if room.detail {
		t.Columns = append(t.Columns, column{Title: "node"})
	}
	for _, layer := range layers {
		length := 0
		if share := float64(layer.Error) / largest; share > 0 {
			length = int(math.Ceil(min(share, 1) * barWidth))
		}
		row := []cell{{layer.Layer, plain}, {fmt.Sprintf("%.2f%%", 100*layer.Error), plain}, {strings.Repeat("█", length), warn}, {layer.Node, quiet}}
		t.Rows = append(t.Rows, row[:len(t.Columns)])
	}
	return section{Title: "Error by layer", Leads: true, Table: t}
}

// stepMap shows the steps of a port: on a page as a map of layers by steps, and on a screen only the wrong ones.
func stepMap(steps []conformance.Step, room room) section {
	if !room.detail {
		s := section{Title: "Wrong steps", Table: &table{Columns: []column{{Title: "wrong step"}, {Title: "your tensor"}, {Title: "its own error", Number: true}}}}
		steps, s.More = clip(slices.DeleteFunc(slices.Clone(steps), func(step conformance.Step) bool { return step.Precision != "wrong" }), room.rows/4, "step")
		for _, step := range steps {
			s.Table.Rows = append(s.Table.Rows, []cell{{step.Stage, plain}, {step.Tensor, quiet}, {size(step.Error), bad}})
		}
		return s
	}
	t, repeats := &table{Columns: []column{{Title: "layer"}}}, map[string]int{}
	for _, step := range steps {
		row, title := step.Layer, cmp.Or(strings.TrimPrefix(strings.TrimPrefix(step.Stage, step.Layer), "."), "sum")
		if repeats[step.Stage]++; row == "" {
			row, title = step.Stage, "result"
		} else if repeats[step.Stage] > 1 {
			title += fmt.Sprint(" ", repeats[step.Stage])
		}
		at := slices.IndexFunc(t.Columns, func(c column) bool { return c.Title == title })
		if at < 0 {
			at, t.Columns = len(t.Columns), append(t.Columns, column{title, true})
		}
		if len(t.Rows) == 0 || t.Rows[len(t.Rows)-1][0].Text != row {
			t.Rows = append(t.Rows, cells(row))
		}
		last := &t.Rows[len(t.Rows)-1]
		*last = append(*last, make([]cell, max(0, at+1-len(*last)))...)
		(*last)[at] = cell{fmt.Sprintf("%.0e", step.Error), cmp.Or(map[string]tone{"float32": quiet, "wrong": bad}[step.Precision], warn)}
	}
	for i, row := range t.Rows {
		t.Rows[i] = append(row, make([]cell, len(t.Columns)-len(row))...)
	}
	return section{Title: "Each step's own error", Leads: true, Table: t}
}
