package pyclass_test

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

var everyStyle = flag.Bool("every-style", false, "plant each fault in every style of block, and not in one")

func requireFindings(t *testing.T, s subject, want string) *conformance.Report {
	t.Helper()
	report, err := s.review(t)
	require.NoError(t, err)
	require.Equal(t, conformance.VerdictFail, report.Verdict)
	assert.ElementsMatch(t, strings.Fields(want), findingIDs(report), "%+v", report.Findings)
	return report
}

func TestPlantedFaultsAreNamed(t *testing.T) {
	styles := []string{
		"", "pre=False, fused=False", "fused=False, masks='hides'", "pre=False, masks='hides'",
		"masks='added'", "pre=False, fused=False, masks='added'",
	}
	for i, test := range []struct {
		class, faults string
		styles        int // how many of the styles, from the first, can hold the fault
	}{
		{"Encoder", "norm-eps-outside-sqrt norm-unbiased-variance", 6},
		{"Encoder", "norm-mean-kept", 6},
		{"Encoder", "norm-affine-dropped", 6},
		{"Encoder", "norm-one-pass-variance", 6},
		{"Encoder", "residual-from-normed", 1},
		{"Encoder", "residual-dropped", 6},
		{"Encoder", "attention-scale gelu-tanh bias-dropped", 6},
		{"Encoder", "softmax-axis", 6},
		{"Encoder", "softmax-overflow", 6},
		{"Encoder", "head-split", 6},
		{"Encoder", "head-merge", 6},
		{"Decoder", "head-split head-merge", 6},
		{"Encoder", "mask-ignored", 6},
		{"Encoder", "mask-after-softmax", 4},
		{"Encoder", "mask-multiplied", 4},
		{"Encoder", "mask-finite-fill", 4},
		{"Encoder", "gelu-sigmoid", 6},
		{"Encoder", "dropout-in-eval", 6},
		{"Encoder", "state-leak", 6},
		{"Causal", "causal-off-by-one", 2},
		{"Causal", "mask-inverted", 2},
		{"Causal", "mask-ignored", 2},
		{"Causal", "mask-after-softmax", 2},
		{"Causal", "mask-multiplied", 2},
		{"Padded", "padding-mask-ignored", 2},
		{"Padded", "padding-mask-on-queries", 2},
		{"Decoder", "cross-attention-swapped", 6},
		{"Decoder", "cross-attention-causal", 2},
		{"Decoder", "memory-padding-ignored", 6},
		{"Decoder", "memory-normed", 6},
		{"Decoder", "norms-swapped", 6},
	} {
		for j, style := range styles[:test.styles] {
			if !*everyStyle && j != i%test.styles {
				continue
			}
			s := subject{class: "planted.py:" + test.class, new: fmt.Sprintf("%s(d_model, nhead, %q, %s)", test.class, test.faults, style)}
			t.Run(s.new, func(t *testing.T) { requireFindings(t, s, test.faults) })
		}
	}
}

func TestClaimsAreHeldToAccount(t *testing.T) {
	const llama = "norm=rms,activation=swiglu,num_kv_heads=2,rope=halves"
	for _, test := range []struct {
		subject
		want string
	}{
		{subject{class: "encoders.py:Wrapped", set: "batch_first=true"}, "batch-layout"},
		{subject{class: "encoders.py:Wrapped", set: "norm_first=true"}, "norm-placement"},
		{subject{class: "encoders.py:Online", set: "causal=true"}, "mask-ignored"},
		{subject{class: "encoders.py:Configured", set: "causal=false"}, "unexplained"},
		{subject{class: "encoders.py:Separate", set: "activation=gelu,layer_norm_eps=1e-5"}, "activation-swapped norm-eps-value"},
		{subject{class: "planted.py:Lookalike", new: "Lookalike(d_model, nhead, 'norms-swapped')"}, "norms-swapped"},
		{subject{class: "planted.py:Lookalike", new: "Lookalike(d_model, nhead, 'mask-inverted')"}, "mask-inverted"},
		{subject{class: "planted.py:Lookalike", new: "Lookalike(d_model, nhead, 'head-mask-order')"}, "head-mask-order"},
		{subject{class: "models.py:Stack", new: "Stack(d_model, nhead, 2, closed=False)"}, "final-norm-missing"},
		{subject{class: "models.py:Stack", set: "final_norm=false"}, "final-norm-extra"},
		{subject{class: "models.py:GPT", new: "GPT(30, d_model, nhead, 2, 20, closed=False)"}, "final-norm-missing"},
		{subject{class: "models.py:Untied", set: "tie_weights=true"}, "weights-untied"},
		{subject{class: "models.py:Llama", new: "Llama(d_model, nhead, 40, pairing='neighbours')", set: llama}, "rope-pairing"},
		{subject{class: "models.py:Llama", new: "Llama(d_model, nhead, 40, fault='rope-base')", set: llama}, "rope-base"},
		{subject{class: "models.py:Llama", new: "Llama(d_model, nhead, 40, fault='gqa-head-order')", set: llama}, "gqa-head-order"},
		{subject{class: "models.py:Llama", new: "Llama(d_model, nhead, 40, fault='swiglu-swapped')", set: llama}, "swiglu-swapped"},
	} {
		t.Run(test.String(), func(t *testing.T) { requireFindings(t, test.subject, test.want) })
	}
}

func TestFaultsOutsideTheCatalogueFail(t *testing.T) {
	for _, test := range []struct {
		subject
		line, says string
	}{
		{subject{new: "Encoder(d_model, nhead, 'no-activation')"}, conformance.CheckWeights, ""},
		{subject{new: "Encoder(d_model, nhead, 'one-norm')"}, conformance.CheckGradientFlow, "last.gamma"},
		{subject{new: "Encoder(d_model, nhead, 'keys-from-query-weights', fused=False)"}, conformance.CheckWeights, ""},
		{subject{new: "Encoder(d_model, nhead, 'detached-network')"}, conformance.CheckGradientFlow, "up.weight"},
		{subject{new: "Encoder(d_model, nhead, 'detached-keys')"}, conformance.CheckGradientFlow, "attention.inputs.0.weight[24:48] (k)"},
		{subject{new: "Listed(d_model, nhead)"}, conformance.CheckGradientFlow, "plain list"},
		{subject{class: "decoders.py:HalfTurned"}, conformance.CheckWeights, ""},
		{subject{class: "models.py:Stack", new: "Stack(d_model, nhead, 2, shared=True)"}, conformance.CheckParameters, ""},
	} {
		if test.class == "" {
			test.class = "planted.py:Encoder"
		}
		t.Run(test.String(), func(t *testing.T) {
			report, err := test.review(t)
			require.NoError(t, err)
			assert.Equal(t, conformance.VerdictFail, report.Verdict)
			line := checklistLine(report, test.line)
			assert.Equal(t, conformance.CheckFailed, line.Status)
			assert.Contains(t, line.Measurement, test.says)
		})
	}
}
