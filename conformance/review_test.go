package conformance_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/builtin"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

var everyForm = flag.Bool("every-form", false, "review every form in the catalogue, not just a few")

// narrow keeps a review to one small group of cases.
const narrow = "layer=encoder,norm_first=true,activation=gelu"

// imitator is the spec with changes. It tests what a review does with a diagnosis; package buggy has the
// blocks that were written apart from the catalogue.
type imitator struct {
	change func(spec.Site, *spec.Steps)
	// before may alter the configuration that is computed, and after the answer.
	before func(*suite.Config)
	after  func(*suite.Case, *conformance.Answer)
	stages bool
	sent   [][]*suite.Case
}

func (m *imitator) Run(_ context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	m.sent = append(m.sent, cases)
	var loader spec.Loader
	answers := make([]conformance.Answer, len(cases))
	for i, c := range cases {
		computed := *c
		if m.before != nil {
			m.before(&computed.Config)
		}
		loaded, err := loader.Load(&computed)
		if err != nil {
			return nil, err
		}
		options := spec.Options{Gradients: true, Stages: m.stages, Change: func(site spec.Site, usual *spec.Steps) *spec.Steps {
			steps := *usual
			if m.change != nil {
				m.change(site, &steps)
			}
			return &steps
		}}
		if c.Config.DType == suite.Float32 {
			options.Rounding = 1
		} else if c.Config.IsHalf() {
			options.Rounding = 1.19 // to other numbers than any that the review draws
		}
		result, err := spec.Run(loaded, options)
		if answers[i].Err = err; err == nil {
			answers[i].Tensors = result.Tensors
		}
		if m.after != nil {
			m.after(c, &answers[i])
		}
	}
	return answers, nil
}

// with commits the first form of each family everywhere.
func with(ids ...string) func(spec.Site, *spec.Steps) {
	return func(site spec.Site, steps *spec.Steps) {
		for _, id := range ids {
			if form := fault.Lookup(id).Forms[0]; form.AppliesAt(site) {
				form.Change(steps, 1e-6) // the only value used is an eps
			}
		}
	}
}

// oddActivation is a fault that the catalogue lacks.
func oddActivation(scope string) func(spec.Site, *spec.Steps) {
	return func(site spec.Site, steps *spec.Steps) {
		if strings.HasPrefix(site.Scope, scope) {
			steps.Activation = spec.Gated(spec.Sigmoid(0.7))
		}
	}
}

func options(t testing.TB, set string, allow ...string) conformance.ReviewOptions {
	t.Helper()
	settings, err := suite.ParseSettings(set)
	require.NoError(t, err)
	return conformance.ReviewOptions{Settings: settings, Allow: allow}
}

func review(t testing.TB, impl conformance.Implementation, set string, allow ...string) *conformance.Report {
	t.Helper()
	report, err := conformance.Review(t.Context(), impl, options(t, set, allow...))
	require.NoError(t, err)
	return report
}

func ids(report *conformance.Report) []string {
	var ids []string
	for _, f := range report.Findings {
		ids = append(ids, f.ID)
	}
	return ids
}

func statuses(report *conformance.Report) map[string]string {
	byID := map[string]string{}
	for _, line := range report.Checklist {
		byID[line.ID] = line.Status
	}
	return byID
}

func TestReviewOfACorrectBlock(t *testing.T) {
	block := &imitator{}
	report := review(t, block, "")
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Empty(t, report.Findings)
	assert.Len(t, block.sent, 3)
	assert.Equal(t, &conformance.Scope{
		MaxLength: 4133, MaxBatch: 35, MaxDModel: 1024, MaxHeads: 32, MaxHeadWidth: 128, MaxFeedForward: 4096,
		DTypes: []string{"float32", "float64"}, Modes: []string{"eval", "train"}, Untried: []string{"gradients"},
	}, report.Scope)
	for _, c := range slices.Concat(block.sent...) {
		require.True(t, c.Config.IsBasic(), "%s was not asked for", c.Name)
	}
	pass, unchecked := conformance.CheckPassed, conformance.NotChecked
	assert.Equal(t, map[string]string{
		"norm-order": pass, "batch-independence": pass, "final-norm": unchecked, "cross-attention": pass, "mask": pass,
		"padding": pass, "dropout": pass, "parameter-count": unchecked, "copied-weights": pass,
	}, statuses(report))
}

func TestEachChecklistLineFails(t *testing.T) {
	for id, test := range map[string]struct{ line, set string }{
		"norm-placement":          {conformance.CheckNormOrder, narrow},
		"batch-layout":            {conformance.CheckBatch, narrow},
		"final-norm-missing":      {conformance.CheckFinalNorm, narrow + ",final_norm=true"},
		"cross-attention-swapped": {conformance.CheckCrossAttention, "layer=decoder,norm_first=true,activation=gelu"},
		"causal-off-by-one":       {conformance.CheckMask, narrow},
		"padding-mask-ignored":    {conformance.CheckPadding, narrow},
		"dropout-site-missing":    {conformance.CheckDropout, narrow},
	} {
		report := review(t, &imitator{change: with(id)}, test.set)
		assert.Equal(t, []string{id}, ids(report), "%+v", report.Findings)
		assert.Equal(t, conformance.CheckFailed, statuses(report)[test.line], id)
		assert.Equal(t, conformance.CheckFailed, statuses(report)[conformance.CheckWeights], id)
	}
}

// reach returns the settings that bring a form's sites into a review.
func reach(form *fault.Form) string {
	const yarn, llama3 = "rope=halves,rope_scaling=yarn,rope_factor=4,rope_context=256", "rope=halves,rope_scaling=llama3,rope_factor=8,rope_context=256"
	set := map[string]string{
		"final-norm-missing": "final_norm=true", "weights-untied": "layer=gpt,tie_weights=true,gradients=true",
		"gqa-head-order": "num_kv_heads=2", "swiglu-swapped": "activation=swiglu",
		"moe-not-renormalised": "num_experts=3", "routing": "num_experts=4,routing=plain",
		"cache-mask-offset": "chunks=2+1+3", "cache-position-offset": "layer=gpt,chunks=2+1+3",
		"rope-axis": "rope=halves,num_kv_heads=2", "qk-norm": "qk_norm=head,rope=halves", "norm-mean-subtracted": "norm=rms",
		"alibi-slopes": "score_bias=alibi", "relative-bias": "score_bias=relative,relative_buckets=8,relative_distance=20",
		"embedding-scale": "layer=gpt", "position-offset": "layer=bert,position_offset=1,skip_padding=true",
	}[form.Family.ID]
	switch needs := func(trait spec.Trait) bool { return form.Needs&trait != 0 }; {
	case strings.Contains(form.What, "window use"):
		set = "num_layers=2,final_norm=false,rope=halves,window=3,window_layers=10,window_rope_base=50"
	case strings.Contains(form.What, "over each head"):
		set = "qk_norm=whole,norm=rms"
	case strings.Contains(form.What, "before the norm"):
		return "norm_first=false"
	case strings.Contains(form.What, "cosines are multiplied"): // over a whole head, this is a wrong scale
		set = yarn + ",rope_fraction=0.5"
	case needs(spec.Rotary) && needs(spec.Scaled):
		set = map[bool]string{true: llama3, false: yarn}[strings.Contains(form.What, "blended") || strings.Contains(form.What, "context")]
	case needs(spec.Partial):
		set = "rope=halves,rope_fraction=0.25"
	case needs(spec.Rotary):
		set = cmp.Or(set, "rope=neighbours")
	case needs(spec.Scaled) && form.At == spec.AtAttention:
		set = "attention_scale=0.3"
	case needs(spec.Scaled):
		set += ",scale_embeddings=true,head_scale=0.7"
	case needs(spec.Windowed) && strings.Contains(form.What, "token"):
		set = "window=2,chunks=4+1+3"
	case needs(spec.Windowed):
		set = "window=3"
	case needs(spec.Capped) || form.Family.ID == "soft-cap" && form.At == spec.AtHead:
		set = "layer=gpt,score_cap=2,logit_cap=2"
	case needs(spec.Beside):
		set = "layer=encoder,parallel=shared"
	case needs(spec.Offset) && form.At == spec.AtNorm:
		set = "norm_gain=offset"
	}
	if set != "" && !strings.Contains(set, "layer=") { // a variant is the same in a decoder, and in either layout
		set += ",layer=encoder,batch_first=true"
	}
	return strings.Trim("norm_first=true,"+set, ",")
}

// committing returns a block that has a form wherever it applies.
func committing(form *fault.Form) *imitator {
	value := 0.0
	if form.Fitted() { // anywhere between two guesses
		at := len(form.Guesses) / 2
		value = form.Guesses[at] + 0.37*(form.Guesses[at+1]-form.Guesses[at])
	}
	if form.Whole {
		value = math.Round(value)
	}
	if small := map[string]float64{"routing": 3, "rope-width": 12, "sliding-window": 11, "relative-bias": 9}[form.Family.ID]; form.Whole && small > 0 {
		value = small
	}
	return &imitator{change: func(site spec.Site, steps *spec.Steps) {
		if form.AppliesAt(site) && (form.Sign != fault.ByGradients || site.Has(spec.Head)) {
			form.Change(steps, value)
		}
	}}
}

func TestFormsAreNamed(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, form := range fault.Forms {
		if form.Needs&(spec.Half|spec.Float16) != 0 || random.IntN(20) != 0 && !*everyForm {
			continue
		}
		t.Run(form.Family.ID+"/"+form.What, func(t *testing.T) {
			t.Parallel()
			report := review(t, committing(form), reach(form))
			require.Equal(t, []string{form.Family.ID}, ids(report), "%+v", report.Findings)
			assert.Equal(t, conformance.VerdictFail, report.Verdict)
			assert.NotEmpty(t, report.Findings[0].Case)
		})
	}
}

func TestValuesAreFitted(t *testing.T) {
	for _, dtype := range []string{suite.Float32, suite.Float64} {
		report := review(t, &imitator{change: func(_ spec.Site, steps *spec.Steps) {
			steps.Eps, steps.Scale = 3.7e-4, func(spec.Dims) float64 { return 0.217 }
		}}, narrow+",dtype="+dtype)
		require.Equal(t, []string{"norm-eps-value", "attention-scale"}, ids(report))
		assert.Equal(t, 3.7e-4, *report.Findings[0].Value)
		assert.Equal(t, 0.217, *report.Findings[1].Value)
		assert.Equal(t, []string{"norm1", "self_attn"}, []string{report.Findings[0].Stage, report.Findings[1].Stage})
		assert.Contains(t, report.Proof, fmt.Sprintf("all %d failing cases", report.Failed))
	}
}

func TestAnUnknownFaultIsLocatedAndNotNamed(t *testing.T) {
	report := review(t, &imitator{change: oddActivation("")}, narrow)
	require.Equal(t, []string{conformance.Unexplained}, ids(report))
	assert.Equal(t, "activation", report.Findings[0].Stage)

	both := func(site spec.Site, steps *spec.Steps) {
		oddActivation("")(site, steps)
		with("head-merge")(site, steps)
	}
	assert.Equal(t, []string{"head-merge", conformance.Unexplained}, ids(review(t, &imitator{change: both}, narrow)))

	// Under some probes, a feed-forward network that does nothing looks like one without its bias.
	silent := func(site spec.Site, steps *spec.Steps) {
		if site.Stage == "linear2" && site.Kind != spec.AtSublayer {
			steps.Read = func(p *spec.Pass, w *spec.Array) *spec.Array { return p.Zeros(w.Shape...) }
		}
	}
	assert.Equal(t, []string{conformance.Unexplained}, ids(review(t, &imitator{change: silent}, narrow)))
}

func TestAFaultInOneLayerIsPlacedThere(t *testing.T) {
	const model = "layer=gpt,num_layers=3,tie_weights=true,dtype=float32"
	for _, stages := range []bool{false, true} {
		report := review(t, &imitator{change: oddActivation("layers.1."), stages: stages}, model)
		require.Equal(t, []string{conformance.Unexplained}, ids(report))
		assert.Equal(t, "layers.1.activation", report.Findings[0].Stage)
	}
	report := review(t, &imitator{change: func(site spec.Site, steps *spec.Steps) {
		if site.Scope == "layers.2." {
			with("qkv-order")(site, steps)
		}
	}}, model)
	require.Equal(t, []string{"qkv-order"}, ids(report))
	assert.Equal(t, "layers.2.self_attn", report.Findings[0].Stage)
}

func TestStagesNeverAccuse(t *testing.T) {
	scaleQueries := func(_ *suite.Case, answer *conformance.Answer) {
		for i := range answer.Tensors["self_attn.q"].Data {
			answer.Tensors["self_attn.q"].Data[i] /= 2
		}
	}
	assert.Equal(t, conformance.VerdictPass, review(t, &imitator{stages: true, after: scaleQueries}, narrow).Verdict)
	report := review(t, &imitator{stages: true, after: scaleQueries, change: oddActivation("")}, narrow)
	assert.Equal(t, "activation", report.Findings[0].Stage)
}

func TestAllow(t *testing.T) {
	tanh := &imitator{change: with("gelu-tanh")}
	report := review(t, tanh, small, "gelu-tanh")
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.True(t, report.Findings[0].Allowed)
	assert.Equal(t, conformance.KindDesignChoice, report.Findings[0].Kind)

	assert.Equal(t, conformance.VerdictFail, review(t, &imitator{change: with("gelu-tanh", "norm-eps-value")}, small, "gelu-tanh").Verdict)
	report = review(t, &imitator{change: with("batch-layout")}, narrow, "batch-layout")
	assert.Equal(t, conformance.VerdictFail, report.Verdict, "errors are not matches")

	for allowed, problem := range map[string]string{"gelu-tan": "not the id", "unexplained": "not the id"} {
		_, err := conformance.Review(t.Context(), tanh, options(t, small, "gelu-tanh", allowed))
		assert.ErrorContains(t, err, problem)
	}
	report = review(t, tanh, small, "gelu-tanh", "head-split")
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Contains(t, strings.Join(report.Notes, "\n"), "head-split is allowed, but the block does not have it")
}

func skipUnless(takes func(*suite.Case) bool) func(*suite.Case, *conformance.Answer) {
	return func(c *suite.Case, answer *conformance.Answer) {
		if !takes(c) {
			*answer = conformance.Answer{Skip: "not my size"}
		}
	}
}

func TestSkips(t *testing.T) {
	_, err := conformance.Review(t.Context(), &imitator{after: skipUnless(func(*suite.Case) bool { return false })}, options(t, narrow))
	require.ErrorContains(t, err, "not my size")

	report := review(t, &imitator{change: with("head-split", "gelu-tanh"), after: skipUnless(func(c *suite.Case) bool {
		return c.Config.DModel == 64 && c.Inputs["src"].Shape.Equal(tensor.Shape{8, 12, 64}) && c.Config.DType == suite.Float32
	})}, narrow)
	assert.Equal(t, []string{"head-split", "gelu-tanh"}, ids(report))
	assert.Equal(t, []conformance.Skip{{Ending: conformance.Declined, Reason: "not my size", Cases: report.Skipped}}, report.Skips)
}

func TestFullyMaskedRowsAreANote(t *testing.T) {
	report := review(t, correct[float32](habits{lanes: 1, fill: -1e9}), "layer=decoder")
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Contains(t, strings.Join(report.Notes, ""), "fully masked")
}

func TestErrorsAreNotGivenAName(t *testing.T) {
	report := review(t, &imitator{after: func(c *suite.Case, answer *conformance.Answer) {
		if c.Inputs["src_mask"] != nil {
			*answer = conformance.Answer{Err: errors.New("index out of range")}
		}
	}}, narrow)
	require.Equal(t, []string{conformance.Unexplained}, ids(report))
	assert.Contains(t, report.Findings[0].Summary, "index out of range")
}

func TestNoiseIsNeitherDropoutNorALeak(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	report := review(t, &imitator{after: func(_ *suite.Case, answer *conformance.Answer) {
		for i := range answer.Tensors[suite.Output].Data {
			answer.Tensors[suite.Output].Data[i] += 1e-2 * random.NormFloat64()
		}
	}}, narrow)
	require.Equal(t, []string{conformance.Unexplained}, ids(report))
	assert.Contains(t, report.Findings[0].Summary, "not deterministic")
}

func TestTheFirstWrongGradientIsNamed(t *testing.T) {
	// The forward pass is right, but no gradient flows through the second norm's mean.
	detached := func(site spec.Site, steps *spec.Steps) {
		if site.Name == "norm2" {
			steps.Centre = func(p *spec.Pass, x *spec.Array) *spec.Array { return p.Sub(x, spec.Detach(p.Mean(x))) }
		}
	}
	for _, size := range []string{",seq=5", ",d_model=40,nhead=5,batch=2,seq=9"} {
		set := narrow + ",gradients=true" + size
		assert.Equal(t, conformance.VerdictPass, review(t, &imitator{}, set).Verdict)
		report := review(t, &imitator{change: detached}, set)
		require.Equal(t, []string{conformance.Unexplained}, ids(report))
		assert.Contains(t, report.Findings[0].Summary, "grad.self_attn.out_proj.")
	}
	assert.Equal(t, conformance.VerdictPass, review(t, &imitator{change: with("gelu-tanh")}, small+",gradients=true", "gelu-tanh").Verdict)
}

func TestAnySize(t *testing.T) {
	block := &imitator{change: with("norm-unbiased-variance", "head-merge", "gelu-tanh")}
	report := review(t, block, narrow+",d_model=256,nhead=4,dim_feedforward=640,batch=1,seq=6")
	assert.Equal(t, []string{"norm-unbiased-variance", "head-merge", "gelu-tanh"}, ids(report))
	assert.True(t, strings.HasPrefix(report.Reference, "the Go spec"), report.Reference)
	for _, c := range slices.Concat(block.sent...) {
		require.ElementsMatch(t, []int{1, 6, 256}, c.Inputs["src"].Shape, c.Name)
		require.Equal(t, 640, c.Config.DimFeedforward, c.Name)
	}
}

func TestImpossibleSettingsAreRefused(t *testing.T) {
	for set, problem := range map[string]string{
		"d_model=10,nhead=4":          "not divisible",
		"d_model=2000000000,nhead=1":  "million parameters",
		"num_layers=2000000000":       "at most",
		"batch=2000000,seq=2000000":   "lower batch or seq",
		"chunks=2+2,seq=5":            "add up to 4",
		"layer=gpt,context=4,seq=5":   "fit in context",
		"layer=encoder,tie_weights=1": "need layer gpt",
	} {
		_, err := conformance.Review(t.Context(), &imitator{}, options(t, set))
		assert.ErrorContains(t, err, problem, set)
	}
}

func TestAClassIsHeldToItsConfiguration(t *testing.T) {
	claimed := suite.Default()
	claimed.DModel, claimed.NHead, claimed.DimFeedforward, claimed.Dropout = 24, 2, 40, 0
	alwaysPostNorm := &imitator{before: func(c *suite.Config) { c.NormFirst = false }}
	run := func(module conformance.Module) *conformance.Report {
		module.Config, module.MaxLength = claimed, 16
		report, err := conformance.Review(t.Context(), alwaysPostNorm, conformance.ReviewOptions{Module: &module})
		require.NoError(t, err)
		return report
	}
	const parameters = 4*24*24 + 4*24 + 2*24*40 + 40 + 24 + 4*24

	assert.Equal(t, conformance.VerdictPass, run(conformance.Module{Parameters: parameters}).Verdict)
	assert.Equal(t, []string{"norm-placement"}, ids(run(conformance.Module{Parameters: parameters, Varies: []string{"norm_first"}})))

	report := run(conformance.Module{Parameters: parameters + 1})
	assert.Equal(t, conformance.VerdictFail, report.Verdict)
	assert.Equal(t, conformance.CheckFailed, statuses(report)[conformance.CheckParameters])
}

func TestReviewCasesHoldsWhatADiagnosisAsksFor(t *testing.T) {
	exported, err := conformance.ReviewCases(options(t, narrow))
	require.NoError(t, err)
	known := map[string]bool{}
	for _, c := range exported {
		require.False(t, known[c.ID()], "%s is there twice", c.ID())
		known[c.ID()] = true
	}
	faults := []string{"norms-swapped", "qkv-order", "head-merge"}
	for _, dtype := range []string{suite.Float32, suite.Float64} {
		block := &imitator{change: with(faults...), after: skipUnless(func(c *suite.Case) bool { return known[c.ID()] && c.Config.DType == dtype })}
		report := review(t, block, narrow)
		assert.ElementsMatch(t, faults, ids(report))
		assert.Equal(t, conformance.CheckPassed, statuses(report)[conformance.CheckBatch], "the checks were exported too")
	}
}

// goblock shares nothing with the spec, so this holds the cases made from the spec, and their thresholds, to account.
func TestGoblockPassesWhateverIsAskedFor(t *testing.T) {
	for _, set := range []string{
		"layer=transformer,norm_first=false,final_norm=true,batch_first=false,activation=relu,seq=70",
		"layer=bert", "layer=gpt,generate=4", "layer=gpt,chunks=3+1+2,rope=halves,positions=none,num_kv_heads=1,norm=rms",
		"layer=gpt,gradients=true,loss=cross_entropy,seq=70", "optimizer=adamw", "vocab_size=50,positions=sinusoidal,scale_embeddings=true,seq=70",
		narrow + ",num_experts=3,layer_scale=channel,head_dim=5",
		narrow + ",training=true,dropout=0.3,bias=false,causal=true",
		"layer=decoder,activation=relu,batch_first=true,gradients=true,d_model=160,batch=2,seq=33",
		"layer=decoder,activation=swiglu,d_model=2,batch=1,seq=2",
	} {
		t.Run(set, func(t *testing.T) {
			t.Parallel()
			report := review(t, builtin.New(), set)
			assert.Empty(t, report.Findings)
			assert.Equal(t, conformance.VerdictPass, report.Verdict)
			assert.Zero(t, report.Skipped)
		})
	}
}

func BenchmarkReview(b *testing.B) {
	const base = narrow + ",batch_first=true,d_model=768,nhead=12,dim_feedforward=3072"
	three := with("norm-eps-value", "head-merge", "gelu-tanh")
	for _, test := range []struct {
		name, set string
		change    func(spec.Site, *spec.Steps)
	}{
		{"correct", "", nil}, {"three-faults", "", three}, {"unexplained", "", oddActivation("")},
		{"768/correct", base, nil}, {"768/three-faults", base, three}, {"768x128/three-faults", base + ",batch=1,seq=128", three},
	} {
		b.Run(test.name, func(b *testing.B) {
			for b.Loop() {
				review(b, &imitator{change: test.change}, test.set)
			}
		})
	}
}
