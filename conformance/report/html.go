package report

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"html/template"
	"io"
	"slices"

	"github.com/torchparity/torchparity/conformance"
)

// maxCaseRows keeps the page quick to open and to filter. Failing cases come first.
const maxCaseRows = 5000

var (
	//go:embed page.html
	pageTemplate string
	//go:embed page.css
	pageStyle string
	//go:embed page.js
	pageScript string
)

// page is what page.html draws.
type page struct {
	outline
	Leading, Following      []section
	Charts                  []*chart
	Cases                   []caseRow
	MoreCases               string
	Passed, Failed, Skipped int

	Style      template.CSS
	Script     template.JS
	ScriptHash string // lets the page's policy allow its own script and no other
}

type caseRow struct {
	conformance.CaseResult
	Tone              tone
	Diff, Limit, Note string
}

// HTML writes the report as one page that needs no network and no other file.
func HTML(w io.Writer, r *conformance.Report) error {
	hash := sha256.Sum256([]byte(pageScript))
	p := page{
		outline: outlineOf(r, pageRoom), Passed: r.Passed, Failed: r.Failed, Skipped: r.Skipped,
		Style: template.CSS(pageStyle), Script: template.JS(pageScript), ScriptHash: base64.StdEncoding.EncodeToString(hash[:]),
	}
	for _, s := range p.Sections {
		if s.Leads {
			p.Leading = append(p.Leading, s)
		} else {
			p.Following = append(p.Following, s)
		}
	}
	p.Charts = slices.DeleteFunc([]*chart{byStage(r.Cases...), byGroup(r.Cases)}, func(c *chart) bool { return c == nil })
	for _, status := range []conformance.Status{conformance.Failed, conformance.Skipped, conformance.Passed} {
		for _, c := range r.Cases {
			if c.Status == status {
				p.Cases = append(p.Cases, rowOf(c))
			}
		}
	}
	p.Cases, p.MoreCases = clip(p.Cases, maxCaseRows, "case")

	// The template is parsed here, and not at start-up, since most runs write no page.
	t, err := template.New("page").Funcs(template.FuncMap{
		"text":    Printable,
		"heatMap": heatMapOf,
		"stages": func(c *conformance.CaseResult) *chart {
			if len(c.Stages) < 2 {
				return nil
			}
			return byStage(*c)
		},
	}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	return t.Execute(w, p)
}

func rowOf(c conformance.CaseResult) caseRow {
	row := caseRow{CaseResult: c, Tone: toneOf(string(c.Status)), Note: c.Message}
	row.Diff, row.Limit = measured(c.MaxDiff, c.Threshold)
	if c.Divergence != nil && row.Note == "" && c.Divergence.Stage != c.Name {
		row.Note = "diverges at " + c.Divergence.Stage
	}
	const longest = 200 // the card of a failing case has the whole message
	if note := []rune(row.Note); len(note) > longest {
		row.Note = "…" + string(note[len(note)-longest:])
	}
	return row
}
