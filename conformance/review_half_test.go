package conformance_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

var halves = []string{suite.BFloat16, suite.Float16}

// reachCheaply keeps to one kind of layer, where that is enough.
func reachCheaply(form *fault.Form) string {
	set := reach(form)
	switch {
	case strings.Contains(set, "layer=") || form.At == spec.AtLayout:
		return set
	case form.Needs&spec.Cross != 0:
		return set + ",layer=decoder,batch_first=true"
	}
	return set + ",layer=encoder,batch_first=true"
}

// A form must be named, or be unexplained, or be among those that the scope says the dtype may not show.
func TestFormsInHalfPrecision(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 3))
	for _, dtype := range halves {
		t.Run(dtype, func(t *testing.T) {
			var tried, named atomic.Int64
			t.Cleanup(func() { t.Logf("%d of %d forms were named", named.Load(), tried.Load()) })
			for _, form := range fault.Forms {
				applies := form.Family != fault.ReducedPrecision && (form.Needs&spec.Float16 == 0 || dtype == suite.Float16)
				if !applies || !*everyForm && (form.Long || form.Sign == fault.ByRounding || random.IntN(120) != 0) {
					continue
				}
				t.Run(form.Family.ID+"/"+form.What, func(t *testing.T) {
					t.Parallel()
					report := review(t, committing(form), reachCheaply(form)+",dtype="+dtype)
					switch tried.Add(1); {
					case report.Verdict == conformance.VerdictPass:
						t.Log("passes")
						assert.Contains(t, report.Scope.Unseen, form.Family.ID)
					case slices.Equal(ids(report), []string{form.Family.ID}):
						named.Add(1)
					default:
						t.Log("is not named:", ids(report))
						require.Subset(t, []string{form.Family.ID, conformance.Unexplained}, ids(report), "%+v", report.Findings)
					}
				})
			}
		})
	}
}

const pinned = narrow + ",batch_first=true,d_model=24,nhead=2,dim_feedforward=40,batch=3,seq=5"

func formOf(id string) *fault.Form { return fault.Lookup(id).Forms[0] }

func TestAFaintFaultIsNamedByItsSignature(t *testing.T) {
	scaled := &imitator{change: func(_ spec.Site, steps *spec.Steps) {
		steps.Scale = func(d spec.Dims) float64 { return 1.05 / math.Sqrt(float64(d.Width)) }
	}}
	for id, block := range map[string]*imitator{
		"gelu-tanh": committing(formOf("gelu-tanh")), "norm-unbiased-variance": committing(formOf("norm-unbiased-variance")), "attention-scale": scaled,
	} {
		report := review(t, block, pinned+",dtype=bfloat16")
		assert.Equal(t, []string{id}, ids(report))
		assert.Equal(t, conformance.VerdictFail, report.Verdict)
		assert.Equal(t, conformance.VerdictPass, review(t, block, pinned+",dtype=bfloat16", id).Verdict)
	}
}

func TestTheScopeListsWhatTheDTypeMayNotShow(t *testing.T) {
	const wide = narrow + ",batch_first=true,d_model=256,nhead=4,dim_feedforward=8,batch=2,seq=4"
	for set, listed := range map[string]bool{pinned + ",dtype=float16": false, wide + ",dtype=bfloat16": true} {
		report := review(t, &imitator{}, set)
		assert.Equal(t, conformance.VerdictPass, report.Verdict)
		assert.Equal(t, listed, slices.Contains(report.Scope.Unseen, "norm-unbiased-variance"), set)
		assert.Contains(t, report.Scope.String(), "gelu-tanh")
	}
}

func TestAFaultInOneTokenDoesNotHideInALongSequence(t *testing.T) {
	report := review(t, &imitator{after: func(_ *suite.Case, answer *conformance.Answer) {
		output := answer.Tensors[suite.Output].Data
		floats.Scale(1.2, output[len(output)-8:])
	}}, narrow+",batch_first=true,d_model=8,nhead=1,dim_feedforward=8,batch=1,seq=64,dtype=bfloat16")
	assert.Equal(t, []string{conformance.Unexplained}, ids(report))
}

func TestHalfPrecisionInAFloat32CaseIsToldTheFlag(t *testing.T) {
	for _, dtype := range halves {
		for _, outputToo := range []bool{false, true} {
			precision := tolerance.Of(dtype)
			round := spec.Function{Value: precision.Round}
			block := &imitator{change: func(_ spec.Site, steps *spec.Steps) {
				if steps.Merge = steps.Merge.Then(func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Apply(round, x) }); outputToo {
					steps.Finish = func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Apply(round, x) }
				}
			}}
			report := review(t, block, pinned, "reduced-precision")
			require.Equal(t, []string{"reduced-precision"}, ids(report))
			assert.Contains(t, report.Findings[0].Fix, "the setting dtype="+dtype)
			assert.Equal(t, conformance.VerdictFail, report.Verdict, "it hides other faults, so it cannot be allowed")
		}
	}
}

func TestWhatHalfPrecisionCannotJudgeIsRefused(t *testing.T) {
	_, err := conformance.Review(t.Context(), &imitator{}, options(t, "layer=gpt,generate=3,dtype=float16"))
	assert.ErrorContains(t, err, "greedy")
}
