package pyclass_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

// slipping returns a class of testdata that takes the name of a mistake to make.
func slipping(file, class, slip string) subject {
	s := subject{class: file + ":" + class}
	if file == "options.py" {
		s.new = fmt.Sprintf("%s(d_model, nhead, dim_feedforward, slip=%q)", class, slip)
	} else if slip != "" {
		s.new = fmt.Sprintf("%s(d_model, nhead, slip=%q)", class, slip)
	}
	return s
}

func requirePass(t *testing.T, s subject) *conformance.Report {
	t.Helper()
	report, err := s.review(t)
	require.NoError(t, err)
	require.Equal(t, conformance.VerdictPass, report.Verdict, "%+v", report.Findings)
	return report
}

func TestAClassIsHeldToItsConstructor(t *testing.T) {
	for _, test := range []struct{ slip, key, want string }{
		{"heads-exchanged", "nhead", "head-count"},
		{"heads-fixed", "nhead", "head-count"},
		{"order-inverted", "norm_first", "norm-placement"},
		{"order-ignored", "norm_first", "norm-placement"},
		{"layout-ignored", "batch_first", "batch-layout"},
		{"causal-ignored", "causal", "mask-ignored"},
		{"activation-ignored", "activation", "activation-swapped"},
		{"eps-ignored", "layer_norm_eps", "norm-eps-value"},
		{"bias-ignored", "bias", "argument-ignored"},
		{"width-ignored", "dim_feedforward", "argument-ignored"},
		{"rate-ignored", "dropout", "dropout-site-missing"},
		{"unscaled", "dropout", "dropout-unscaled"},
		{"wrong-scale", "dropout", "train-mode-differs"},
		{"drops-scores", "dropout", "dropout-before-softmax"},
		{"drops-skip", "dropout", "dropout-on-residual"},
		{"peeks-in-training", "causal", "mask-ignored"},
		{"detached", "gradients", "unexplained"},
		{"half-softmax", "dropout", "reduced-precision"},
	} {
		s := slipping("options.py", "Block", test.slip)
		s.only = test.key
		t.Run(test.slip, func(t *testing.T) { requireFindings(t, s, test.want) })
	}
	t.Run("a config's field", func(t *testing.T) { requireFindings(t, subject{class: "options.py:Misconfigured"}, "norm-placement") })
	for slip, want := range map[string]string{"groups-ignored": "argument-ignored", "ratio-ignored": "argument-ignored", "tiled": "gqa-head-order"} {
		s := subject{class: "options.py:Grouped", new: fmt.Sprintf("Grouped(d_model, nhead, slip=%q)", slip), only: "num_kv_heads"}
		t.Run(slip, func(t *testing.T) { requireFindings(t, s, want) })
	}
	t.Run("a value in --new", func(t *testing.T) {
		requireFindings(t, subject{class: "options.py:Block", new: "Block(24, 4, 40, post_norm=True, slip='order-ignored')"}, "norm-placement")
	})
}

func TestAClassThatKeepsToItsConstructorPasses(t *testing.T) {
	report := requirePass(t, subject{class: "options.py:Block", allow: "reduced-precision"})
	assert.Equal(t, "Block(d_model=24, nhead=6, d_ff=52, dropout=0.1, attn_dropout=0.1)", report.Built)
	assert.InDelta(t, 1e-6, report.Config.LayerNormEps, 0)
	assert.Subset(t, report.Scope.Modes, []string{"train", "gradients"})
	assert.Contains(t, report.Scope.Untried, "the constructor's slip")
	assert.Contains(t, fmt.Sprint(report.Notes), "casts to float32")

	report = requirePass(t, subject{class: "options.py:Picky"})
	assert.NotContains(t, checklistLine(report, conformance.CheckNormOrder).Measurement, "post-norm")

	for _, class := range []string{"Configured", "Stack"} {
		report = requirePass(t, subject{class: "options.py:" + class})
		assert.Regexp(t, "pre-norm.*post-norm", checklistLine(report, conformance.CheckNormOrder).Measurement)
		assert.Contains(t, report.Scope.Modes, "train")
	}
	assert.True(t, requirePass(t, subject{class: "options.py:Grouped"}).Config.Causal)
	assert.Contains(t, requirePass(t, subject{class: "options.py:Skipping"}).Scope.Untried, "train")
	assert.Equal(t, 64, requirePass(t, subject{class: "options.py:Wide"}).Config.DModel)
}

func TestEveryArgumentOfForwardIsExercised(t *testing.T) {
	const unnamed = "a fault that the catalogue lacks"
	for _, test := range []struct{ class, slip, want string }{
		{"Flagged", "", ""},
		{"Flagged", "flag-ignored", "mask-ignored"},
		{"Flagged", "flag-drops-padding", "padding-mask-ignored"},
		{"Hinted", "", ""},
		{"Hinted", "floats-as-bools", "float-mask-as-bool"},
		{"Hinted", "bools-added", unnamed},
		{"Counted", "", ""},
		{"Counted", "lengths-ignored", "padding-mask-ignored"},
		{"Counted", "one-too-long", unnamed},
		{"TwoMasks", "", ""},
		{"TwoMasks", "second-shifted", unnamed},
		{"IdleMask", "", "mask-ignored"},
		{"Biased", "", ""},
	} {
		t.Run(test.class+" "+test.slip, func(t *testing.T) {
			switch s := slipping("arguments.py", test.class, test.slip); test.want {
			case "":
				requirePass(t, s)
			case unnamed:
				report, err := s.review(t)
				require.NoError(t, err)
				assert.Equal(t, conformance.VerdictFail, report.Verdict)
			default:
				requireFindings(t, s, test.want)
			}
		})
	}
}

func TestACacheMustEqualTheFullPass(t *testing.T) {
	for _, test := range []struct {
		class, slip string
		passes      bool
	}{
		{"Returned", "", true},
		{"Returned", "single-tokens-asserted", true},
		{"Returned", "single-tokens-assumed", false},
		{"Returned", "mask-not-offset", false},
		{"Returned", "past-ignored", false},
		{"Mutated", "", true},
		{"Mutated", "forgets", false},
		{"Unmasked", "", true},
		{"Positioned", "", true},
		{"Positioned", "overwrites", false},
	} {
		t.Run(test.class+" "+test.slip, func(t *testing.T) {
			if s := slipping("arguments.py", test.class, test.slip); test.passes {
				assert.Contains(t, requirePass(t, s).Scope.Modes, "cache")
			} else {
				requireFindings(t, s, "cache-mismatch")
			}
		})
	}
}

func TestAClassIsBuiltAgainAtRealSizes(t *testing.T) {
	far := func(class, slip string) subject {
		s := slipping("arguments.py", class, slip)
		s.far = true
		return s
	}
	for _, class := range []string{"Limited", "Interleaved"} {
		scope := requirePass(t, far(class, "")).Scope
		assert.Greater(t, scope.MaxLength, 4096)
		assert.Equal(t, []int{1024, 32, 128}, []int{scope.MaxDModel, scope.MaxHeads, scope.MaxHeadWidth})
	}
	requireFindings(t, far("Interleaved", "narrow"), "unexplained")
}
