package pyclass_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

// layer is designs.py's, with these parts and further arguments.
func layer(parts, more string) subject {
	return subject{class: "designs.py:Layer", new: fmt.Sprintf("Layer(d_model, nhead, %q, %s)", parts, more), only: "window"}
}

func TestDesignsAreRecognised(t *testing.T) {
	for i, test := range []struct {
		subject
		settings string
	}{
		{layer("qk-norm rope partial parallel", ""), "activation=swiglu norm=rms qk_norm=head rope_base=50000 rope_fraction=0.5 parallel=separate biases=out+up+down"},
		{layer("given sandwich offset", "'gelu', 9, 20.0"), "activation=geglu rope=halves branch_norm=sandwich norm_gain=offset window=9 score_cap=20"},
		{layer("after rope linear", "'relu'"), "activation=reglu branch_norm=after rope_scaling=linear rope_factor=4"},
		{layer("experts plain relative unscaled", ""), "num_experts=3 experts_per_token=2 routing=plain score_bias=relative_causal attention_scale=1"},
		{subject{class: "designs.py:Attention", new: "Attention(d_model, 2, 'rope llama3')"}, "layer=attention rope_scaling=llama3 rope_factor=8 rope_context=2048"},
		{subject{class: "designs.py:Attention", new: "Attention(32, 4, 'alibi')"}, "layer=attention score_bias=alibi"},
		{subject{class: "designs.py:Bert"}, "layer=bert"},
		{subject{class: "library.py:LlamaForCausalLM", new: "yarn()"}, "rope_scaling=yarn rope_factor=4 rope_context=64"},
		{subject{class: "library.py:Gemma2ForCausalLM", new: "gemma()"}, "window=4 window_layers=10 attention_scale=0.0625 score_cap=50 logit_cap=30"},
		{subject{class: "transformers:GPT2LMHeadModel", set: "activation=gelu_tanh", only: "none"}, "layer=gpt tie_weights=true"},
		{subject{class: "library.py:RobertaModel", new: "roberta()"}, "position_offset=2 skip_padding=true"},
		{subject{class: "torch.nn:Transformer", new: "Transformer(d_model, nhead, 1, 1, 40)", only: "none"}, "layer=transformer final_norm=true"},
	} {
		t.Run(test.String(), func(t *testing.T) {
			report, err := test.review(t)
			require.NoError(t, err)
			require.Equal(t, conformance.VerdictPass, report.Verdict, "%+v", report.Findings)
			assert.Subset(t, strings.Split(report.Design.Set, ","), strings.Fields(test.settings))

			if i > 1 {
				return
			}
			test.set = report.Design.Set
			demanded, err := test.review(t)
			require.NoError(t, err)
			assert.Equal(t, conformance.VerdictPass, demanded.Verdict, "the settings that it prints must work")
		})
	}
}

func TestAnotherDesignIsNamedAndItsSettingsMayBeAllowed(t *testing.T) {
	s := layer("offset", "")
	s.allow = "norm-mean-kept bias-dropped"
	report, err := s.review(t)
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Equal(t, "a pre-norm layer with SwiGLU, RMSNorm, gains of 1 + w", report.Design.Name)
	assert.Empty(t, report.Constructor)
}

func TestNoSettingAbsorbsAFault(t *testing.T) {
	source, err := os.ReadFile("testdata/designs.py")
	require.NoError(t, err)
	for _, test := range []struct {
		subject
		id, line string
	}{
		{layer("rope bug-exponent", ""), "rope-base", "a * cos"},
		{layer("given bug-keys", ""), "rope-missing", "a * cos"},
		{layer("bug-window", "window=9"), "sliding-window", "q @ k.mT"},
		{layer("bug-cap", "softcap=20.0"), "soft-cap", "q @ k.mT"},
		{layer("bug-act", "'gelu'"), "activation-swapped", "self.act(gate)"},
	} {
		t.Run(test.String(), func(t *testing.T) {
			at := requireFindings(t, test.subject, test.id).Findings[0].Source
			require.Positive(t, at.Line)
			assert.Contains(t, strings.Split(string(source), "\n")[at.Line-1], test.line)
		})
	}
	report := requireFindings(t, layer("unscaled", ""), "attention-scale")
	assert.Equal(t, conformance.KindDesignChoice, report.Findings[0].Kind)
}

func TestExtremeScoresGetPastQKNorm(t *testing.T) {
	report, err := subject{class: "head_norm.py:HeadNormed"}.review(t)
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	requireFindings(t, subject{class: "head_norm.py:UnshiftedSoftmax"}, "softmax-overflow")
	requireFindings(t, subject{class: "head_norm.py:FiniteFill"}, "mask-finite-fill")
}

func TestWhatCannotBePlacedIsNamed(t *testing.T) {
	_, err := layer("experts always", "").review(t)
	require.ErrorContains(t, err, "its router at designs.py:")
}
