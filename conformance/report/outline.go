package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// An outline is a report as words and tables. It is made once, so the terminal, Markdown and HTML say the same.
type outline struct {
	Tone     tone
	Verdict  string
	Headline string
	Facts    []field
	Sections []section
}

// A section holds any of cards, a table and fields, drawn in that order.
type section struct {
	Title  string
	Cards  []card
	Table  *table
	Fields []field
	More   string // says what was left out
	Leads  bool   // it comes before the page's charts
}

// A card is a finding, a failing case or a boundary between versions.
type card struct {
	Tone   tone
	Title  string
	Tags   []string
	Lead   string
	Fields []field
	Case   *conformance.CaseResult // for the page to draw
}

type field struct {
	Label, Text string
	Code        bool // to be copied, or a program's own lines: never rewrapped
	Folded      bool // long code, which the reader opens
}

type table struct {
	Columns []column // a table whose columns have no titles has no head
	Rows    [][]cell
}

type column struct {
	Title  string
	Number bool
}

type cell struct {
	Text string
	Tone tone
}

// A tone is what a colour means. Its values are class names on the HTML page.
type tone string

const (
	plain tone = ""
	good  tone = "good"
	bad   tone = "bad"
	warn  tone = "warn"
	quiet tone = "quiet"
)

// room is how much of each long list a format shows.
type room struct {
	failures, rows, tensors int
	detail                  bool // explanations, scripts, and a review's groups
	figures                 bool
	weights                 bool // the whole table of them, even for a pass
}

var (
	screenRoom  = room{failures: 3, rows: 40, tensors: 200}
	commentRoom = room{failures: 5, rows: 60, tensors: 100, detail: true}
	pageRoom    = room{failures: 6, rows: 2000, tensors: 2000, detail: true, figures: true}
)

func outlineOf(r *conformance.Report, room room) outline {
	o := outline{Tone: toneOf(string(r.Verdict)), Verdict: strings.ToUpper(string(r.Verdict))}
	about := fields(field{Label: "Checked", Text: r.Subject}, field{Label: "Against", Text: r.Reference}, field{Label: "Versions", Text: versions(r.Environment)})
	var sections []section
	switch {
	case r.HasDiff():
		o.Headline, sections = r.Summary, diffSections(r, room)
		about = fields(field{Label: "A", Text: r.Reference}, field{Label: "B", Text: r.Subject})
	case r.HasDrift():
		o.Headline, sections = r.Conclusion, driftSections(&r.Drift, room)
	case r.HasDiagnosis():
		o.Headline, sections = reviewHeadline(r), reviewSections(r, room)
	default:
		o.Headline = tally(r)
		sections = []section{failures(r.Cases, room.failures), groups(r.Groups), skips(conformance.SkipsOf(r.Cases), room)}
	}
	if r.Verdict == conformance.VerdictError {
		o.Headline, _, _ = strings.Cut(r.Error, "\n")
		o.Facts = fields(field{Label: "Detail", Text: strings.TrimSpace(r.Error[len(o.Headline):]), Code: true})
	}
	for _, caution := range r.Cautions {
		o.Facts = append(o.Facts, field{Label: "Caution", Text: caution})
	}
	if r.Scope != nil {
		o.Facts = append(o.Facts, field{Label: "Scope", Text: r.Scope.String()})
	}
	if r.Verdict != conformance.VerdictPass {
		o.Facts = append(o.Facts, fields(field{Label: "Precision", Text: r.Precision})...)
	}
	if p := r.Predictions; p != nil {
		text := fmt.Sprintf("KL divergence %.2g, and the same top token at %.0f%% of %s; these decide nothing", p.KLDivergence, 100*p.SameTopToken, count(p.Tokens, "position"))
		o.Facts = append(o.Facts, field{Label: "Logits", Text: text})
	}
	if d := r.Design; d != nil {
		o.Facts = append(o.Facts, fields(field{Label: "Design", Text: d.Line}, field{Label: "Adapted", Text: strings.Join(d.Adapted, "; ")})...)
	}
	var notes section
	if r.HasDiagnosis() && !room.detail { // the causes come straight after the verdict
		notes.Fields = about
	} else {
		o.Facts = append(o.Facts, about...)
	}
	for _, note := range r.Notes {
		notes.Fields = append(notes.Fields, field{Label: "Note", Text: note})
	}
	for _, s := range append(sections, notes) {
		if len(s.Cards) > 0 || len(s.Fields) > 0 || s.Table != nil && len(s.Table.Rows) > 0 {
			o.Sections = append(o.Sections, s)
		}
	}
	return o
}

func versions(e suite.Environment) string {
	switch {
	case e.Torch == "":
		return ""
	case e.Transformers == "":
		return "PyTorch " + e.Torch + ", with no transformers"
	}
	return "PyTorch " + e.Torch + ", transformers " + e.Transformers
}

func toneOf(status string) tone { return cmp.Or(statusTones[status], quiet) }

var statusTones = map[string]tone{
	"pass": good, "fail": bad, "error": warn,
	conformance.DriftBehaviour: bad, conformance.DriftRounding: warn, conformance.DriftUnstable: warn,
}

// fields keeps those that have something to say.
func fields(all ...field) []field {
	return slices.DeleteFunc(all, func(f field) bool { return f.Text == "" })
}

// clauses joins the parts of a sentence that are not empty.
func clauses(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
}

func cells(texts ...string) []cell {
	row := make([]cell, len(texts))
	for i, text := range texts {
		row[i].Text = text
	}
	return row
}

// clip shortens a list to the room for it, and says how much is missing.
func clip[T any](all []T, limit int, noun string) (shown []T, more string) {
	if len(all) <= limit {
		return all, ""
	}
	return all[:limit], "and " + count(len(all)-limit, "more "+noun) + ", which the JSON report lists"
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// size writes a difference or a threshold to two digits, which is all that it means.
func size[T ~float64](value T) string {
	if value == 0 {
		return "0"
	}
	return strings.TrimPrefix(fmt.Sprintf("%.1e", float64(value)), "+") // Inf has a sign
}

// measured writes a difference and its threshold. Without a threshold nothing was compared.
func measured[T ~float64](diff, threshold T) (string, string) {
	if math.IsNaN(float64(threshold)) {
		return "-", "-"
	}
	return size(diff), size(threshold)
}
