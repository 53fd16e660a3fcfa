package drift

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/bits"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensor"
)

const testError = 1e-7

// history is a workload that is told what each case gives in each version, one letter for each:
//
//	A to D  results far apart        a  A, rounded otherwise
//	1 to 9  A, each a further step of two thirds of a threshold away
//	!  an error    N  NaN    S  another shape    -  the version does not install
//	?  noise       f  B on the first trial, and then A      l  B until the trial with stages, and then A
type history struct {
	cases  []string
	trials map[int]int // by version
}

func (h *history) run(_ context.Context, s *side, cases []int, why purpose) ([]*outcome, error) {
	var version int
	_, _ = fmt.Sscanf(s.release, "v%d", &version)
	h.trials[version]++
	var outcomes []*outcome
	for _, index := range cases {
		switch letter := h.cases[index][version]; {
		case letter == '-':
			return nil, errors.New("no such build")
		case letter == '!':
			outcomes = append(outcomes, raisedOutcome("TypeError: no\nat self_attn"))
		case letter == 'N':
			outcomes = append(outcomes, result(math.NaN()))
		case letter == 'S':
			outcomes = append(outcomes, result(1, 1))
		case letter == 'a':
			outcomes = append(outcomes, result(1+testError))
		case letter == '?':
			outcomes = append(outcomes, result(float64(10+h.trials[version])))
		case letter == 'f' && why == measuring, letter == 'l' && why != tracing:
			outcomes = append(outcomes, result(2))
		case letter == 'f', letter == 'l':
			outcomes = append(outcomes, result(1))
		case letter <= '9':
			outcomes = append(outcomes, result(1+float64(letter-'0')*conformance.Threshold(testError)*2/3))
		default:
			outcomes = append(outcomes, result(float64(1+letter-'A')))
		}
	}
	return outcomes, nil
}

func measured(name string, values ...float64) value {
	return value{name: name, Tensor: tensor.Of(values, len(values)), ownError: testError, ulp: testError}
}

func result(values ...float64) *outcome {
	return &outcome{results: []value{measured("output", values...)}}
}

func bisectHistory(options Options, cases ...string) (*conformance.Report, *history, error) {
	h := &history{cases: cases, trials: map[int]int{}}
	options.Trials = DefaultTrials
	b := &bisection{Options: options, workload: h.run}
	for version := range cases[0] {
		b.sides = append(b.sides, &side{Version: Version{release: fmt.Sprint("v", version)}})
	}
	for index := range cases {
		b.subjects = append(b.subjects, subject{name: fmt.Sprint("case", index), group: fmt.Sprint("group", index)})
	}
	report, err := b.bisect(context.Background())
	return report, h, err
}

func boundariesOf(report *conformance.Report) string {
	var texts []string
	for _, b := range report.Boundaries {
		texts = append(texts, fmt.Sprintf("%s>%s %s x%d", b.LastGood, b.FirstBad, b.Kind, len(b.Cases)))
	}
	return strings.Join(texts, "; ")
}

func TestSearch(t *testing.T) {
	const pass, fail, unsure = conformance.VerdictPass, conformance.VerdictFail, conformance.VerdictError
	bitwise, all := Options{Bitwise: true}, Options{All: true}
	for name, c := range map[string]struct {
		options Options
		cases   string
		verdict conformance.Verdict
		want    string
	}{
		"no change":                   {cases: "AAAA", verdict: pass},
		"NaN at both ends":            {cases: "NNNN", verdict: pass},
		"rounding is not behaviour":   {cases: "AAaa", verdict: pass},
		"rounding, when asked":        {bitwise, "AAaaBB", fail, "v1>v2 rounding x1; v3>v4 behaviour x1"},
		"many cases, one cause":       {cases: "AAB CCD AAA", verdict: fail, want: "v1>v2 behaviour x2"},
		"two causes at one boundary":  {cases: "AAB NNA AAC", verdict: fail, want: "v1>v2 behaviour x2; v1>v2 behaviour x1"},
		"each case has its own":       {cases: "AAAAAAB ABBBBBB", verdict: fail, want: "v0>v1 behaviour x1; v5>v6 behaviour x1"},
		"error, then silently wrong":  {cases: "A!!!!!BB", verdict: fail, want: "v0>v1 behaviour x1; v5>v6 behaviour x1"},
		"shape":                       {cases: "AAS", verdict: fail, want: "v1>v2 behaviour x1"},
		"undone between equal ends":   {cases: "ABBA", verdict: pass},
		"undone, with --all":          {all, "ABBA", fail, "v0>v1 behaviour x1; v2>v3 behaviour x1"},
		"undone, met on the way":      {cases: "ABBBA AAAAB", verdict: fail, want: "v0>v1 behaviour x1; v3>v4 behaviour x2"},
		"small steps that add up":     {cases: "A122", verdict: fail, want: "v1>v2 behaviour x1"},
		"a gap away from the change":  {cases: "AAA-AAB", verdict: fail, want: "v5>v6 behaviour x1"},
		"a gap at the change":         {cases: "AA--BB", verdict: fail, want: "v1>v4 behaviour x1"},
		"a noisy version":             {cases: "AAA?AAB", verdict: fail, want: "v5>v6 behaviour x1"},
		"a fluke that looks like bad": {cases: "AAAfAAB", verdict: fail, want: "v5>v6 behaviour x1"},
		"a fluke that lasts":          {cases: "AAAlAAB", verdict: fail, want: "v5>v6 behaviour x1"},
		"a fluke at an end":           {cases: "AAf", verdict: unsure},
		"noise at an end":             {cases: "AA? AAA", verdict: unsure},
		"noise hides no other case":   {cases: "??? ABB", verdict: fail, want: "v0>v1 behaviour x1"},
		"nothing but errors":          {cases: "!!!", verdict: unsure},
	} {
		t.Run(name, func(t *testing.T) {
			report, _, err := bisectHistory(c.options, strings.Fields(c.cases)...)
			require.NoError(t, err)
			assert.Equal(t, c.verdict, report.Verdict)
			assert.Equal(t, c.want, boundariesOf(report))
			assert.NotEmpty(t, report.Conclusion)
		})
	}
}

func TestOneBoundaryCostsLogarithmicInstalls(t *testing.T) {
	for versions := 2; versions <= 40; versions++ {
		for firstBad := 1; firstBad < versions; firstBad++ {
			report, h, err := bisectHistory(Options{}, strings.Repeat("A", firstBad)+strings.Repeat("B", versions-firstBad))
			require.NoError(t, err)
			require.Equal(t, fmt.Sprint("v", firstBad), report.FirstBad)
			require.LessOrEqual(t, len(h.trials), bits.Len(uint(versions-1))+2, "%d versions", versions)
			require.GreaterOrEqual(t, min(h.trials[0], h.trials[versions-1]), 2)
			require.Equal(t, [2]int{3, 3}, [2]int{h.trials[firstBad-1], h.trials[firstBad]})
		}
	}
}

// Whatever the history, each boundary is a real one, none lies hidden between ends that differ, and --all finds all.
func TestBoundariesAreReal(t *testing.T) {
	require.NoError(t, flag.Set("rapid.seed", "1"))
	rapid.Check(t, func(t *rapid.T) {
		letters := rapid.StringMatching(`[AB!N][AB!N-]{0,12}[AB!N]`).Draw(t, "history")
		all := rapid.Bool().Draw(t, "all")
		var changes []string
		for previous, version := 0, 1; version < len(letters); version++ {
			if letters[version] == '-' {
				continue
			}
			if letters[version] != letters[previous] {
				changes = append(changes, fmt.Sprintf("v%d>v%d behaviour x1", previous, version))
			}
			previous = version
		}
		report, _, err := bisectHistory(Options{All: all}, letters)
		require.NoError(t, err)
		if all {
			require.Equal(t, strings.Join(changes, "; "), boundariesOf(report))
		} else if letters[0] != letters[len(letters)-1] {
			require.Subset(t, changes, strings.Split(boundariesOf(report), "; "))
		}
	})
}

func TestSkippedVersionsLeaveARange(t *testing.T) {
	report, _, err := bisectHistory(Options{}, "A-?B")
	require.NoError(t, err)
	require.Len(t, report.Boundaries, 1)
	assert.Equal(t, []string{"v1", "v2"}, report.Boundaries[0].Untested)
	assert.Equal(t, "no such build", report.Versions[1].Skipped)
	assert.Equal(t, []conformance.DriftCell{
		{Status: "same", Text: "ok"}, {Status: "skipped", Text: "skipped"},
		{Status: "unstable", Text: "unstable"}, {Status: "behaviour", Text: "ok"},
	}, report.Matrix[0].Cells)
	assert.Equal(t, []string{"v2 did not give the same result twice, and was left out (case0)."}, report.Notes)
}

func TestAnEndThatCannotRunIsAnError(t *testing.T) {
	for letters, want := range map[string]string{"-AB": "cannot run v0", "AA-": "cannot run v2"} {
		_, h, err := bisectHistory(Options{}, letters)
		require.ErrorContains(t, err, want)
		assert.Zero(t, h.trials[1])
	}
}
