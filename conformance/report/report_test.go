package report_test

import (
	"encoding/json"
	"encoding/xml"
	"io"
	"math"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

func TestTextOfARun(t *testing.T) {
	assert.Equal(t, `FAIL  3 of 4 cases failed, 1 skipped
Checked: block
Against: PyTorch

Failing cases
  wrong  float32
    first diverges at self_attn, by 5.0e-01 (threshold 1.0e-05)
    Worst: self_attn[0, 1, 2] is 0.1, expected 0.6
    Rerun: torchparity run --case wrong
  crash  float32, and 1 other case
    crashed
    Its output ended:
        one
        two

group    dtype    cases  worst difference  threshold  result
encoder  float64      1           1.0e-15    2.0e-14  pass
decoder  float32      3                 -          -  3 failed
masks    float32      1                 -          -  skipped

Skipped
  1 case  declined  no masks

Note: noted
`, draw(t, report.Text, sampleRun("")))
}

func TestTextOfAReview(t *testing.T) {
	assert.Equal(t, `FAIL  Differs from PyTorch: gelu-tanh (3 of 4 cases failed, 1 skipped)

Causes
  gelu-tanh  at activation, design choice, moves the output by 4.7e-04
    GELU is the tanh form
    Why: PyTorch uses erf.
    Fix: Use erf.
  Proof: PyTorch with this change matches you to 2e-15.
  Never read: norm1.bias

Checklist
  pass         padding does not leak: moved by 0
  fail         copied weights match: 4.7e-04
  not checked  a stack ends in a norm: one layer

Failing cases
  crash  float32, and 1 other case
    crashed
    Its output ended:
        one
        two

Skipped
  1 case  declined  no masks

the reference's weight  yours
norm1.*                 ln.*
Nearest: nn.TransformerEncoderLayer(24, 4)

Checked: block
Against: PyTorch
Note: noted
`, draw(t, report.Text, sampleReview("")))
}

func TestTextOfADiff(t *testing.T) {
	assert.Equal(t, `FAIL  2 tensors differ
A: a.pt
B: b.pt

tensor  difference  max abs  max rel  max ulp  elements  where
w       values      5.0e-01  3.3e-01       12    2 of 6  NaN on one side in 1 element; [1, 2] is 1 in A, 1.5 in B
extra   only in B         -        -        -         -  float32 [2, 3]
`, draw(t, report.Text, sampleDiff("")))
}

func TestTextOfABisection(t *testing.T) {
	assert.Equal(t, `FAIL  One change

Changes
  2.4.1 → 2.5.1  behaviour, at self_attn
    NaN became a number
    Cases: empty-row and 1 other
    Also changed: mkl 2023 → 2024
    Reproducer: drift.py
    2.4.1 prints: nan
    2.5.1 prints: 0.5

cases                2.0.0–2.4.1  2.5.1
masked rows          NaN          → ok
encoder and 1 other  ok           ok
→ behaviour changed here, ≈ rounding changed here, ? the version disagrees with itself
`, draw(t, report.Text, sampleDrift("")))
}

func TestUsersTextCannotSteerATerminal(t *testing.T) {
	for name, sample := range samples {
		shown := draw(t, report.Text, sample(hostile))
		assert.True(t, utf8.ValidString(shown), name)
		assert.Contains(t, shown, `\x1b[2J\r\x00\u009b\u202e`, name)
		assert.False(t, strings.ContainsFunc(shown, func(r rune) bool { return r != '\n' && unicode.In(r, unicode.Cc, unicode.Bidi_Control) }), name)
	}
}

// structure lists the kinds of node in a Markdown document, but for plain text.
func structure(document string) (kinds []string) {
	root := goldmark.New(goldmark.WithExtensions(extension.GFM)).Parser().Parse(text.NewReader([]byte(document)))
	_ = ast.Walk(root, func(n ast.Node, entering bool) (ast.WalkStatus, error) {
		if entering && n.Kind() != ast.KindText {
			kinds = append(kinds, n.Kind().String())
		}
		return ast.WalkContinue, nil
	})
	return kinds
}

func TestUsersTextIsNeverMarkdown(t *testing.T) {
	for name, sample := range samples {
		harmless := structure(draw(t, report.Markdown, sample("\nwords")))
		assert.Equal(t, harmless, structure(draw(t, report.Markdown, sample(hostile))), name)
	}
	assert.Contains(t, structure(draw(t, report.Markdown, sampleRun(""))), "Table")
}

func TestALineThatStartsWithUsersTextIsStillAParagraph(t *testing.T) {
	for _, message := range []string{"- item", "1. item", "---", "+ item", "    indented", "==="} {
		r := sampleRun("")
		r.Cases[2].Message, r.Cases[3].Message = message, message
		assert.Equal(t, structure(draw(t, report.Markdown, sampleRun(""))), structure(draw(t, report.Markdown, r)), message)
	}
}

type junit struct {
	Tests    int `xml:"tests,attr"`
	Failures int `xml:"failures,attr"`
	Errors   int `xml:"errors,attr"`
	Cases    []struct {
		Name string `xml:"name,attr"`
	} `xml:"testsuite>testcase"`
}

func parseJUnit(t *testing.T, r *conformance.Report) (parsed junit) {
	require.NoError(t, xml.Unmarshal([]byte(draw(t, report.JUnit, r)), &parsed))
	require.Len(t, parsed.Cases, parsed.Tests)
	return parsed
}

func TestJUnitCountsEveryTest(t *testing.T) {
	for name, want := range map[string][4]int{
		"run": {5, 3, 0, 1}, "review": {9, 5, 0, 2}, "diff": {1, 1, 0, 0}, "bisect": {1, 1, 0, 0}, "error": {1, 0, 1, 0},
	} {
		got := parseJUnit(t, samples[name](hostile))
		skipped := strings.Count(draw(t, report.JUnit, samples[name](hostile)), "<skipped ")
		assert.Equal(t, want, [4]int{got.Tests, got.Failures, got.Errors, skipped}, name)
	}
}

// The attributes are those that the schema of Jenkins's xUnit plugin allows.
func TestJUnitHasTimesAndNoOtherAttributes(t *testing.T) {
	r := samples["run"]("")
	r.Elapsed = 2500 * time.Millisecond
	text := draw(t, report.JUnit, r)
	assert.Contains(t, text, `<testsuites name="torchparity" tests="5" failures="3" errors="0" time="2.500">`)
	assert.Regexp(t, `<testsuite name="[^"]*" tests="\d" failures="\d" errors="0" time="\d\.\d00" skipped="1">`, text)
	assert.Len(t, regexp.MustCompile(`<testcase classname="[^"]*" name="[^"]*" time="0.500">`).FindAllString(text, -1), 5)
}

func TestEveryFileIsRecognised(t *testing.T) {
	for name, sample := range samples {
		for _, write := range []func(io.Writer, *conformance.Report) error{report.HTML, report.JUnit, report.Markdown} {
			assert.True(t, report.Recognise([]byte(draw(t, write, sample(hostile)))), name)
		}
	}
}

func TestJUnitFailsExactlyWhenTheVerdictDoes(t *testing.T) {
	allowed := sampleReview("")
	allowed.Cases, allowed.Findings[0].Allowed, allowed.Verdict = allowed.Cases[:1], true, conformance.VerdictPass
	assert.Zero(t, parseJUnit(t, allowed).Failures)
	assert.Equal(t, 1, parseJUnit(t, &conformance.Report{Verdict: conformance.VerdictFail}).Failures)
	noDrift := parseJUnit(t, &conformance.Report{Verdict: conformance.VerdictPass, Drift: conformance.Drift{}})
	assert.Equal(t, [2]int{1, 0}, [2]int{noDrift.Tests, noDrift.Failures})
}

func TestJSONHasNoNullListAndNoInfiniteNumber(t *testing.T) {
	var encoded strings.Builder
	require.NoError(t, report.JSON(&encoded, struct {
		List    []string
		Numbers []float64
		Single  float32
		Absent  int `json:",omitempty"`
		Text    string
	}{Numbers: []float64{math.NaN(), math.Inf(-1), 0.5}, Single: float32(math.Inf(1)), Text: "a\xff"}))
	assert.JSONEq(t, `{"List": [], "Numbers": [null, null, 0.5], "Single": null, "Text": "a\ufffd"}`, encoded.String())

	for name, sample := range samples {
		encoded.Reset()
		require.NoError(t, report.JSON(&encoded, sample(hostile)))
		var fields map[string]any
		require.NoError(t, json.Unmarshal([]byte(encoded.String()), &fields), name)
		assert.IsType(t, []any{}, fields["cases"], name)
		assert.IsType(t, []any{}, fields["findings"], name)
	}
}

func TestAnEmptySectionCanBeReadAndHasNoKeys(t *testing.T) {
	var empty conformance.Report
	assert.Empty(t, empty.Checklist)
	assert.Empty(t, empty.Conclusion+empty.Summary)

	for key, r := range map[string]conformance.Report{
		"":          empty,
		"checklist": {Diagnosis: conformance.Diagnosis{Proof: "exact"}},
		"last_good": {Drift: conformance.Drift{Conclusion: "no change"}},
		"tensors":   {Diff: conformance.Diff{Summary: "the same"}},
	} {
		var ours strings.Builder
		require.NoError(t, report.JSON(&ours, &r))
		assert.NotContains(t, ours.String(), "null")
		standard, err := json.Marshal(r)
		require.NoError(t, err)
		for _, other := range []string{"checklist", "last_good", "tensors"} {
			assert.Equal(t, other == key, strings.Contains(ours.String(), other), "%s in %s", other, &ours)
			assert.Equal(t, other == key, strings.Contains(string(standard), other), "%s in %s", other, standard)
		}
	}
}

func TestAnnotationsKeepAUsersTextInsideOneCommand(t *testing.T) {
	var text strings.Builder
	require.NoError(t, report.Annotations(&text, &conformance.Report{Findings: []conformance.Finding{{
		ID: "gelu-tanh", Summary: "100%\r\n::warning::", Source: arch.Origin{File: "a,b:c.py", Line: 7},
		ReferenceSource: arch.Origin{File: "lib/model.py", Line: 9, Text: "y = gelu(x)"},
	}}}))
	_, commands, _ := strings.Cut(text.String(), "\n")
	assert.Equal(t, `::error file=a%2Cb%3Ac.py,line=7,title=gelu-tanh::100%25\r%0A::warning::%0AReference: model.py:9  y = gelu(x)`+"\n", commands)
	assert.True(t, report.Recognise([]byte(text.String())))
}

func TestANamesLineEndCannotPassForALineOfTheReport(t *testing.T) {
	const name = "div\nPASS  Equals PyTorch"
	r := &conformance.Report{
		Verdict: conformance.VerdictFail, Diagnosis: conformance.Diagnosis{Proof: name}, Notes: []string{name},
		Findings: []conformance.Finding{{ID: "unexplained", Stage: name, Summary: name, Fix: name, Source: arch.Origin{Node: name}}},
	}
	var text strings.Builder
	require.NoError(t, report.Text(&text, r))
	assert.NotRegexp(t, `\n *PASS`, text.String())
	assert.Contains(t, text.String(), `Yours: div\nPASS`)
}

func TestAPassThatLimitsCutShortSaysSoFirst(t *testing.T) {
	r := &conformance.Report{
		Verdict: conformance.VerdictPass, Passed: 2, Diagnosis: conformance.Diagnosis{Built: "Block()"}, Cautions: []string{"it has code of its own"},
		Scope: &conformance.Scope{Limits: []string{"lengths above 128"}}, Environment: suite.Environment{Torch: "2.1", Transformers: "5.0"},
	}
	var text strings.Builder
	require.NoError(t, report.Text(&text, r))
	assert.Regexp(t, `^PASS  Equals PyTorch within its limits, which leave out lengths above 128 .*\nCaution: it has code`, text.String())
	assert.Contains(t, text.String(), "PyTorch 2.1, transformers 5.0")
}
