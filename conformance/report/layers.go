package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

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
