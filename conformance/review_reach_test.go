package conformance_test

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

// small is narrow with no long cases, for a test of something else.
const small = narrow + ",batch_first=true,seq=5"

func hiding(hides func(d spec.Dims, example, head, query, key int) bool) func(spec.Site, *spec.Steps) {
	return func(_ spec.Site, steps *spec.Steps) {
		steps.OwnMask = func(p *spec.Pass, d spec.Dims) *spec.Array {
			return p.Mask(func(example, head, query, key int) float64 {
				if hides(d, example, head, query, key) {
					return spec.Hidden
				}
				return 0
			})
		}
	}
}

func clippedAt(limit float64) func(spec.Site, *spec.Steps) {
	return func(_ spec.Site, steps *spec.Steps) {
		usual := steps.Activation
		steps.Activation.Value = func(x float64) float64 { return min(usual.Value(x), limit) }
	}
}

func TestAFaultThatShowsOnlyAtRealSizesFails(t *testing.T) {
	for name, test := range map[string]struct {
		set, summary string
		hides        func(d spec.Dims, example, head, query, key int) bool
	}{
		"far keys":         {narrow, "with length 2067 the block is right, and with 4133 it is not", func(_ spec.Dims, _, _, _, key int) bool { return key >= 4096 }},
		"at a pinned size": {narrow + ",d_model=64,nhead=4", "with length", func(_ spec.Dims, _, _, _, key int) bool { return key >= 64 }},
		"examples":         {small, "with batch 18 the block is right, and with 35", func(_ spec.Dims, example, _, _, key int) bool { return example >= 32 && key == 1 }},
		"heads":            {small, "with nhead 16 the block is right, and with 32", func(_ spec.Dims, _, head, _, key int) bool { return head >= 16 && key == 1 }},
		"wide heads":       {small, "with head width 64 the block is right, and with 128", func(d spec.Dims, _, _, _, key int) bool { return d.Width > 64 && key == 1 }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			report := review(t, &imitator{change: hiding(test.hides)}, test.set)
			require.Equal(t, []string{conformance.Unexplained}, ids(report))
			assert.Contains(t, report.Findings[0].Summary, test.summary)
		})
	}
}

func TestHardValuesReachABlockWhateverIsPinnedOrSkipped(t *testing.T) {
	unmasked := skipUnless(func(c *suite.Case) bool { return len(c.Inputs) == 1 })
	for _, limit := range []float64{6, 65504} {
		report := review(t, &imitator{change: clippedAt(limit), after: unmasked}, small+",d_model=64,nhead=4")
		assert.Equal(t, []string{conformance.Unexplained}, ids(report), limit)
	}
	for _, set := range []string{small, small + ",bias=false", small + ",causal=true"} {
		assert.Equal(t, []string{"softmax-max-floor"}, ids(review(t, &imitator{change: with("softmax-max-floor")}, set)), set)
	}
}

func TestEveryKindOfMaskReachesALargeBlock(t *testing.T) {
	lostBesideAnother := func(site spec.Site, steps *spec.Steps) {
		if site.Has(spec.Combined | spec.Float) {
			with("padding-mask-ignored")(site, steps)
		}
	}
	report := review(t, &imitator{change: lostBesideAnother}, "layer=encoder,d_model=256,nhead=4,dtype=float32")
	assert.Equal(t, []string{"padding-mask-ignored"}, ids(report))
}

func TestAnErrorAtAnExtremeIsALimit(t *testing.T) {
	upTo := func(c *suite.Case, answer *conformance.Answer) {
		if probe.SizeOf(c).Length > 1024 || c.Config.DModel > 512 {
			*answer = conformance.Answer{Err: errors.New("the buffer is too small")}
		}
	}
	report := review(t, &imitator{after: upTo}, narrow)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Equal(t, []int{531, 512}, []int{report.Scope.MaxLength, report.Scope.MaxDModel})
	assert.Equal(t, "past the block's limits: the buffer is too small", report.Skips[0].Reason)

	window := hiding(func(d spec.Dims, _, _, _, key int) bool { return d.Queries > 400 && d.Queries < 520 && key == 1 })
	assert.Equal(t, conformance.VerdictFail, review(t, &imitator{after: upTo, change: window}, narrow).Verdict, "nearer sizes are judged")
}

func TestTooLittleIsNoPass(t *testing.T) {
	for set, takes := range map[string]func(*suite.Case) bool{
		"":      func(c *suite.Case) bool { return c.Config.DModel == 1 && probe.SizeOf(c).Length < 100 },
		"seq=1": func(*suite.Case) bool { return true },
	} {
		_, err := conformance.Review(t.Context(), &imitator{after: skipUnless(takes)}, options(t, set))
		require.ErrorContains(t, err, "too little was checked")
	}

	chosen := options(t, "")
	chosen.Only = func(c *suite.Case) bool { return c.Name == "shapes-encoder-all-1" }
	report, err := conformance.Review(t.Context(), &imitator{}, chosen)
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Equal(t, 1, report.Scope.MaxDModel)
}

func TestTheScopeNamesWhatWasDeclined(t *testing.T) {
	report := review(t, &imitator{after: skipUnless(func(c *suite.Case) bool {
		return c.Config.Layer == suite.Encoder && c.Config.NormFirst && c.Config.DType == suite.Float32 && len(c.Inputs) == 1
	})}, "seq=6")
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Subset(t, report.Scope.Untried, []string{"float64", "train", "attention masks", "padding masks", "decoder layers", "post-norm"})
	assert.NotContains(t, report.Scope.Untried, "extreme scores")
}

func TestANameIsNotProvedOnRowsThatWereLeftOut(t *testing.T) {
	junk := func(c *suite.Case, answer *conformance.Answer) {
		loaded, err := new(spec.Loader).Load(c)
		require.NoError(t, err)
		if padding := c.Inputs["src_key_padding_mask"]; padding != nil {
			reach, err := spec.Run(loaded, spec.Options{EmptyRow: math.NaN(), Change: func(site spec.Site, usual *spec.Steps) *spec.Steps {
				steps := *usual
				if form := fault.Lookup("padding-mask-on-queries").Forms[1]; form.AppliesAt(site) {
					form.Change(&steps, 0)
				}
				return &steps
			}})
			require.NoError(t, err)
			for i, value := range reach.Tensors[suite.Output].Data {
				if math.IsNaN(value) {
					answer.Tensors[suite.Output].Data[i] += 7
				}
			}
		}
	}
	assert.Equal(t, []string{conformance.Unexplained}, ids(review(t, &imitator{after: junk}, small)))

	// With a finite fill those rows have values of their own, and these are reproduced.
	filled := func(site spec.Site, steps *spec.Steps) {
		for _, c := range []fault.Change{fault.HarmlessFills[0], {Form: fault.Lookup("padding-mask-on-queries").Forms[2]}} {
			if c.Form.AppliesAt(site) {
				c.Form.Change(steps, c.Value)
			}
		}
	}
	assert.Equal(t, []string{"padding-mask-on-queries"}, ids(review(t, &imitator{change: filled}, small)))
}

func TestATraceOfADifferenceDoesNotTakeTheBlame(t *testing.T) {
	report := review(t, &imitator{change: func(_ spec.Site, steps *spec.Steps) {
		usual := steps.Spread
		steps.Spread = func(p *spec.Pass, variance *spec.Array, eps float64) *spec.Array {
			return p.Scale(usual(p, variance, eps), 1+1e-9)
		}
		steps.Normalise = steps.Normalise.Then(func(p *spec.Pass, w *spec.Array) *spec.Array { return p.Mul(w, w) })
	}}, "layer=encoder,norm_first=false,activation=gelu,seq=5")
	require.Equal(t, []string{conformance.Unexplained}, ids(report))
	assert.Equal(t, "self_attn", report.Findings[0].Stage)
}

func TestEachFindingHasItsOwnSize(t *testing.T) {
	narrowed := func(_ *suite.Case, answer *conformance.Answer) {
		for i, value := range answer.Tensors[suite.Output].Data {
			answer.Tensors[suite.Output].Data[i] = float64(float32(value))
		}
	}
	report := review(t, &imitator{change: with("head-merge"), after: narrowed}, small)
	require.Equal(t, []string{"head-merge", "reduced-precision"}, ids(report))
	assert.Greater(t, report.Findings[0].Size, 0.1)
	assert.Less(t, report.Findings[1].Size, 1e-4)
}

func TestAFittedValueHoldsAtTheBlocksOwnSize(t *testing.T) {
	scaledBy := func(scale func(width float64) float64) *conformance.Report {
		o := options(t, "")
		var err error
		o.Cases, err = conformance.ReviewCases(options(t, small+",d_model=256,nhead=4,dtype=float32"))
		require.NoError(t, err)
		o.Cases = slices.DeleteFunc(o.Cases, func(c *suite.Case) bool { return c.Group != probe.GeneratedGroup })
		report, err := conformance.Review(t.Context(), &imitator{change: func(_ spec.Site, steps *spec.Steps) {
			steps.Scale = func(d spec.Dims) float64 { return scale(float64(d.Width)) }
		}}, o)
		require.NoError(t, err)
		return report
	}
	report := scaledBy(func(width float64) float64 { return 1 / math.Sqrt(width+1) })
	require.Equal(t, []string{"attention-scale"}, ids(report))
	assert.Contains(t, report.Findings[0].Summary, "head width + 1)")
	assert.Equal(t, []string{conformance.Unexplained}, ids(scaledBy(func(width float64) float64 { return 1 / math.Sqrt(width+math.Log(width)) })))
}

func TestProbesKeepTheSettingsOfTheFixtures(t *testing.T) {
	recorded, err := suite.Load(fixtures.FS, func(c *suite.Case) bool { return strings.HasPrefix(c.Name, "textbook-encoder") })
	require.NoError(t, err)
	own := recorded.Cases[0].Config
	inferenceOnly := &imitator{change: with("head-merge"), before: func(c *suite.Config) { c.LayerNormEps, c.Training = own.LayerNormEps, false }}
	report, err := conformance.Review(t.Context(), inferenceOnly, conformance.ReviewOptions{Cases: recorded.Cases})
	require.NoError(t, err)
	assert.Equal(t, []string{"head-merge"}, ids(report))
}

func TestTheLengthOfAWindowIsFound(t *testing.T) {
	report := review(t, &imitator{change: hiding(func(_ spec.Dims, _, _, query, key int) bool { return query-key >= 100 })}, narrow+",causal=true,batch_first=true")
	require.Equal(t, []string{"sliding-window"}, ids(report))
	assert.Equal(t, 100.0, *report.Findings[0].Value)
}

func TestALargeClassThatTakesNoMaskIsAskedForGradients(t *testing.T) {
	large := suite.Default()
	large.DModel, large.NHead, large.DimFeedforward = 256, 4, 1024
	cases, err := (&probe.Maker{Fixed: true, Varies: []string{"gradients"}}).Generate(large)
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(cases, func(c *suite.Case) bool { return c.Config.Gradients && c.Inputs["src_mask"] == nil }))
}
