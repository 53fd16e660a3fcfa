package report

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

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
