package report

import (
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"html/template"
	"image"
	"image/color"
	"image/png"
	"io"
	"math"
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

// The ends of the scale, and the colour of NaN, as the legend in page.css has them.
var (
	mildest    = color.NRGBA{R: 254, G: 222, B: 170, A: 255}
	severest   = color.NRGBA{R: 190, G: 18, B: 60, A: 255}
	notANumber = color.NRGBA{R: 124, G: 58, B: 237, A: 255}
)

// A heatMap draws a tensor's errors, one pixel to a cell. Cells within the threshold are left clear.
type heatMap struct {
	*conformance.ErrorMap
	Stage     string
	Image     template.URL
	Low, High string // empty if no error is a number
	HasNaN    bool
}

func heatMapOf(d *conformance.Divergence) (*heatMap, error) {
	if d == nil || d.Map == nil || len(d.Map.Cells) == 0 {
		return nil, nil
	}
	h, threshold, high := &heatMap{ErrorMap: d.Map, Stage: d.Stage}, float64(d.Threshold), 0.0
	for _, row := range h.Cells {
		for _, diff := range row {
			if math.IsInf(diff, 1) {
				h.HasNaN = true
			} else {
				high = max(high, diff)
			}
		}
	}
	if high > threshold {
		h.Low, h.High = size(threshold), size(high)
	}

	picture := image.NewNRGBA(image.Rect(0, 0, len(h.Cells[0]), len(h.Cells)))
	for y, row := range h.Cells {
		for x, diff := range row {
			switch {
			case math.IsInf(diff, 1):
				picture.SetNRGBA(x, y, notANumber)
			case diff > threshold:
				picture.SetNRGBA(x, y, heat(diff/high))
			}
		}
	}
	var encoded bytes.Buffer
	err := png.Encode(&encoded, picture)
	h.Image = template.URL("data:image/png;base64," + base64.StdEncoding.EncodeToString(encoded.Bytes()))
	return h, err
}

// heat returns the colour at a share of the scale, from 0 to 1.
func heat(share float64) color.NRGBA {
	mix := func(from, to uint8) uint8 { return uint8(float64(from) + share*(float64(to)-float64(from))) }
	return color.NRGBA{mix(mildest.R, severest.R), mix(mildest.G, severest.G), mix(mildest.B, severest.B), 255}
}
