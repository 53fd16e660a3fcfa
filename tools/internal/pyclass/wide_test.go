package pyclass_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

func TestAWideClassIsExaminedNarrowAndDescribedWide(t *testing.T) {
	for class, source := range map[string]string{"wide.py:Block": "part of qkv", "encoders.py:TransformerEncoderLayer": "self_attn.in_proj_weight"} {
		report, err := subject{class: class, set: "d_model=1024,nhead=8,dim_feedforward=37", only: "gradients"}.review(t)
		require.NoError(t, err)
		assert.Equal(t, conformance.VerdictPass, report.Verdict, class)
		assert.Equal(t, [2]int{1024, 37}, [2]int{report.Config.DModel, report.Config.DimFeedforward})
		assert.Equal(t, conformance.CheckPassed, checklistLine(report, conformance.CheckParameters).Status)
		assert.Contains(t, report.Built, "d_model=1024")
		assert.Contains(t, report.WeightMap[0].Source, source)
		assert.Contains(t, report.Scope.Modes, "gradients")
		assert.Contains(t, report.Notes, "Training and any cache were tried in a narrower build, of d_model 32.")
	}
}

func TestOnlyTheDemandedWidthsCount(t *testing.T) {
	const huge = "d_model=2816,nhead=22,dim_feedforward=37"
	for _, test := range []struct {
		subject
		finding, stage string
	}{
		{subject{class: "wide.py:TanhAndRightOnlyWhenWide", set: huge}, "gelu-tanh", "activation"},
		{subject{class: "wide.py:WrongBackward", set: huge}, "unexplained", "linear1.bias"},
		{subject{class: "wide.py:WrongBackwardAndRightOnlyWhenWide", set: huge}, "unexplained", "linear1.bias"},
	} {
		t.Run(test.String(), func(t *testing.T) {
			report, err := test.review(t)
			require.NoError(t, err)
			require.Equal(t, []string{test.finding}, findingIDs(report))
			assert.Equal(t, test.stage, report.Findings[0].Stage)
		})
	}
}
