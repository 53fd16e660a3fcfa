package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// tally counts the cases. It always names the skipped ones, so that partial cover is not taken for full.
func tally(r *conformance.Report) string {
	checked := count(r.Passed+r.Failed, "case")
	text := checked + " passed"
	if r.Failed > 0 {
		text = fmt.Sprintf("%d of %s failed", r.Failed, checked)
	}
	if r.Skipped > 0 {
		text += fmt.Sprintf(", %d skipped", r.Skipped)
	}
	return text
}

func groups(all []conformance.Group) section {
	t := &table{Columns: []column{
		{Title: "group"}, {Title: "dtype"}, {"cases", true}, {"worst difference", true}, {"threshold", true}, {Title: "result"},
	}}
	for _, g := range all {
		result := cell{"pass", good}
		switch {
		case g.Failed > 0:
			result = cell{fmt.Sprintf("%d failed", g.Failed), bad}
		case g.Passed == 0:
			result = cell{"skipped", quiet}
		}
		if g.Skipped > 0 && g.Passed+g.Failed > 0 {
			result.Text += fmt.Sprintf(", %d skipped", g.Skipped)
		}
		diff, threshold := measured(g.MaxDiff, g.Threshold)
		t.Rows = append(t.Rows, append(cells(g.Name, g.DType, strconv.Itoa(g.Passed+g.Failed+g.Skipped), diff, threshold), result))
	}
	return section{Title: "Groups", Table: t}
}

// failures shows a spread of the failing cases: any that findings name, then the first of each group, and so on.
// Cases that failed with the same message share a card.
func failures(cases []conformance.CaseResult, limit int, findings ...conformance.Finding) section {
	type ranked struct {
		conformance.CaseResult
		rank int
	}
	var failing []ranked
	alike, inGroup, left := map[string]int{}, map[string]int{}, 0
	for _, c := range cases {
		if c.Status != conformance.Failed {
			continue
		}
		left++
		if alike[c.Message]++; c.Message != "" && alike[c.Message] > 1 {
			continue
		}
		// A case looks the same in each dtype, so one is shown, unless a finding names the other.
		isNamed := slices.ContainsFunc(findings, func(f conformance.Finding) bool { return f.Case == c.Name+"-"+c.DType })
		if !isNamed && c.Message == "" && slices.ContainsFunc(failing, func(other ranked) bool { return other.Name == c.Name }) {
			continue
		}
		inGroup[c.Group]++
		failing = append(failing, ranked{c, inGroup[c.Group]})
		if isNamed {
			failing[len(failing)-1].rank = 0
		}
	}
	slices.SortStableFunc(failing, func(a, b ranked) int { return a.rank - b.rank })

	s := section{Title: "Failing cases"}
	for _, c := range failing[:min(limit, len(failing))] {
		card := failure(c.CaseResult)
		left--
		if others := alike[c.Message] - 1; c.Message != "" && others > 0 {
			card.Tags = append(card.Tags, "and "+count(others, "other case"))
			left -= others
		}
		s.Cards = append(s.Cards, card)
	}
	if left > 0 {
		s.More = "and " + count(left, "more failing case") + ", which the JSON report lists"
	}
	return s
}

func failure(c conformance.CaseResult) card {
	f := card{Tone: bad, Title: c.Name, Tags: []string{c.DType}, Case: &c}
	var detail, worst string
	if f.Lead = c.Message; strings.Contains(c.Message, "\n") {
		f.Lead, detail = "", c.Message
	}
	if d := c.Divergence; d != nil && d.Index != nil {
		f.Lead = clauses(f.Lead, fmt.Sprintf("first diverges at %s, by %s (threshold %s)", d.Stage, size(d.MaxDiff), size(d.Threshold)))
		worst = fmt.Sprintf("%s%v is %s, expected %s", d.Stage, tensor.Shape(d.Index), value(d.Got, c.DType), value(d.Want, c.DType))
	}
	f.Fields = fields(
		field{Label: "Error", Text: detail, Code: true},
		field{Label: "Its output ended", Text: c.Log, Code: true},
		field{Label: "Worst", Text: worst},
		field{Label: "Rerun", Text: c.Rerun, Code: true},
	)
	return f
}

// value writes an element with every digit that its dtype holds.
func value[T ~float64](v T, dtype string) string {
	if dtype == "float32" || dtype == "float16" || dtype == "bfloat16" {
		return strconv.FormatFloat(float64(v), 'g', -1, 32)
	}
	return strconv.FormatFloat(float64(v), 'g', -1, 64)
}

func skips(reasons []conformance.Skip, room room) section {
	s := section{Title: "Skipped", Table: &table{Columns: []column{{Number: true}, {}, {}}}}
	reasons, s.More = clip(reasons, room.rows/5, "reason")
	for _, skip := range reasons {
		s.Table.Rows = append(s.Table.Rows, cells(count(skip.Cases, "case"), string(cmp.Or(skip.Ending, conformance.Declined)), skip.Reason))
	}
	return s
}
