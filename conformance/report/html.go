package report

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"image"
	"image/color"
	"image/png"
	"io"
	"math"
	"regexp"
	"slices"
	"strings"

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

// maxChartRows is the most stages that a chart of many cases shows before it folds the layers together.
const maxChartRows = 48

// A chart places errors on a log scale of error over threshold. Places are percentages of its width.
type chart struct {
	Title     string
	Rows      []chartRow
	Ticks     []tick
	Threshold float64
}

type chartRow struct {
	Label string
	Tone  tone
	Worst string
	Marks []mark

	ratios []float64
}

type mark struct {
	At   float64
	Tone tone
}

type tick struct {
	At    float64
	Label string
}

// series gathers ratios under labels, and keeps the labels in the order computed.
type series struct {
	rows []chartRow
	last int // the row last asked for, after which a new label goes
}

// row finds or makes the row for a label.
func (s *series) row(label string) *chartRow {
	i := slices.IndexFunc(s.rows, func(row chartRow) bool { return row.Label == label })
	if i < 0 {
		i = min(s.last+1, len(s.rows))
		s.rows = slices.Insert(s.rows, i, chartRow{Label: label})
	}
	s.last = i
	return &s.rows[i]
}

func (row *chartRow) add(diff, threshold conformance.Number) {
	switch {
	case !(threshold > 0): // nothing was compared, or the values had to be equal
	case math.IsNaN(float64(diff)):
		row.ratios = append(row.ratios, math.Inf(1))
	default:
		row.ratios = append(row.ratios, float64(diff/threshold))
	}
}

var layerPrefix = regexp.MustCompile(`^((encoder|decoder)\.)?(layers\.\d+\.)?`)

// stageOfAnyLayer names a stage without its place in a stack.
func stageOfAnyLayer(name string) string {
	kind, _, _ := strings.Cut(name, ".")
	if kind == "grad" || kind == "trained" {
		return kind + ".*"
	}
	name = name[len(layerPrefix.FindString(name)):]
	if strings.HasPrefix(name, "layers.") {
		return "layers.*"
	}
	return name
}

// byStage charts the compared tensors of the cases, and is nil when there is none. Among many cases, each is followed
// only as far as its first divergence, so that what is merely downstream does not hide where differences start.
func byStage(cases ...conformance.CaseResult) *chart {
	labels := map[string]string{}
	for _, c := range cases {
		for _, stage := range c.Stages {
			labels[stage.Name] = stage.Name
		}
	}
	if len(labels) > maxChartRows && len(cases) > 1 {
		for name := range labels {
			labels[name] = stageOfAnyLayer(name)
		}
	}
	var s series
	for _, c := range cases {
		s.last = -1
		downstream := false
		for _, stage := range c.Stages {
			if row := s.row(labels[stage.Name]); stage.Message == "" && !downstream {
				row.add(stage.MaxDiff, stage.Threshold)
			}
			downstream = downstream || len(cases) > 1 && c.Divergence != nil && c.Divergence.Stage == stage.Name
		}
	}
	return s.chart("By stage")
}

func byGroup(cases []conformance.CaseResult) *chart {
	var s series
	for _, c := range cases {
		if c.Status != conformance.Skipped && (c.Message == "" || !math.IsNaN(float64(c.MaxDiff))) {
			s.last = len(s.rows)
			s.row(cmp.Or(c.Group, "cases")).add(c.MaxDiff, c.Threshold)
		}
	}
	return s.chart("By group")
}

func (s *series) chart(title string) *chart {
	s.rows = slices.DeleteFunc(s.rows, func(row chartRow) bool { return len(row.ratios) == 0 })
	if len(s.rows) == 0 {
		return nil
	}
	// The scale runs over these powers of ten. An exact match sits on its left end, and NaN on its right.
	const lowest, highestShown = -3.0, 16.0
	highest := 1.0
	for _, row := range s.rows {
		for _, ratio := range row.ratios {
			if !math.IsInf(ratio, 1) {
				highest = min(max(highest, math.Ceil(math.Log10(ratio))), highestShown)
			}
		}
	}
	place := func(power float64) float64 {
		return math.Round((min(max(power, lowest), highest)-lowest)/(highest-lowest)*200) / 2
	}
	c := &chart{Title: title, Rows: s.rows, Threshold: place(0)}
	step := math.Ceil((highest - lowest) / 4)
	for power := -step * math.Floor(-lowest/step); power <= highest; power += step {
		c.Ticks = append(c.Ticks, tick{place(power), times(math.Pow(10, power))})
	}
	for i := range c.Rows {
		row := &c.Rows[i]
		slices.Sort(row.ratios)
		for _, ratio := range row.ratios {
			if row.Tone = good; ratio > 1 {
				row.Tone = bad
			}
			row.Marks, row.Worst = append(row.Marks, mark{place(math.Log10(ratio)), row.Tone}), times(ratio)
		}
		row.Marks = slices.Compact(row.Marks)
	}
	return c
}

// times writes a ratio to a threshold.
func times(ratio float64) string {
	switch {
	case math.IsInf(ratio, 1):
		return "NaN"
	case ratio == 0:
		return "exact"
	case ratio >= 10 && ratio < 1e4:
		return fmt.Sprintf("%.0f×", ratio)
	}
	return strings.NewReplacer("e+0", "e", "e+", "e", "e-0", "e-").Replace(fmt.Sprintf("%.2g×", ratio))
}
