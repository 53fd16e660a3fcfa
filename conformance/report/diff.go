package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func diffSections(r *conformance.Report, room room) []section {
	// The cases of two files are their tensors, which the table already shows. Those of fixture folders have groups.
	if !slices.ContainsFunc(r.Groups, func(g conformance.Group) bool { return g.Name != "" }) {
		sections := []section{tensors(r.Tensors, room.tensors, room)}
		if room.figures {
			mapped := slices.DeleteFunc(slices.Clone(r.Cases), func(c conformance.CaseResult) bool {
				return c.Divergence == nil || c.Divergence.Map == nil
			})
			maps := section{Title: "Where they differ"}
			for _, c := range mapped[:min(len(mapped), room.failures)] {
				maps.Cards = append(maps.Cards, card{Tone: bad, Title: c.Name, Tags: []string{c.DType}, Case: &c})
			}
			sections = append(sections, maps)
		}
		return sections
	}
	return []section{failures(r.Cases, room.failures), tensors(r.Tensors, room.rows/2, room), groups(r.Groups)}
}

func tensors(all []conformance.TensorDiff, limit int, room room) section {
	s := section{Title: "Tensors", Table: &table{Columns: []column{
		{Title: "tensor"}, {Title: "difference"}, {"max abs", true}, {"max rel", true}, {"max ulp", true}, {"elements", true}, {Title: "where"},
	}}}
	if passing := slices.IndexFunc(all, func(d conformance.TensorDiff) bool { return d.Status == conformance.Passed }); passing >= 0 {
		limit = min(limit, passing+room.rows/4)
	}
	all, s.More = clip(all, limit, "tensor")
	for _, d := range all {
		row := []cell{{d.Name, plain}, {string(d.Kind), toneOf(string(d.Status))}}
		if math.IsNaN(d.MaxAbs) {
			row = append(row, cells("-", "-", "-", "-")...)
		} else {
			share := fmt.Sprintf("%d of %d", d.Differing, d.A.Shape.Len())
			row = append(row, cells(size(d.MaxAbs), size(d.MaxRel), ulps(d.MaxULP), share)...)
		}
		s.Table.Rows = append(s.Table.Rows, append(row, cell{where(d), plain}))
	}
	return s
}

func ulps(steps float64) string {
	if steps < 1e5 {
		return strconv.FormatFloat(math.Round(steps*10)/10, 'f', -1, 64)
	}
	return size(steps)
}

func where(d conformance.TensorDiff) string {
	var worst, mismatches string
	switch {
	case d.A == nil:
		worst = d.B.DType + " " + d.B.Shape.String()
	case d.B == nil:
		worst = d.A.DType + " " + d.A.Shape.String()
	case d.Index != nil:
		worst = fmt.Sprintf("%v is %s in A, %s in B", tensor.Shape(d.Index), value(d.A.Value, d.A.DType), value(d.B.Value, d.B.DType))
	}
	if d.NaNMismatches > 0 {
		mismatches = "NaN on one side in " + count(d.NaNMismatches, "element")
	}
	return clauses(d.Message, mismatches, worst)
}
