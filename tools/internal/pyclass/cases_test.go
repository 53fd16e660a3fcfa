package pyclass_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
)

const (
	kinds = "testdata/against/kinds.py:"
	built = "testdata/against/built.py:"
)

func TestAllThatAReferenceTakesAndGivesIsTried(t *testing.T) {
	const set = "d_model=32,nhead=2,seq=9"
	r := comparison{reference: kinds + "Mixer", class: kinds + "Mixer", set: set}.review(t)
	require.Equal(t, conformance.VerdictPass, r.Verdict, "%+v", r.Findings)
	assert.Equal(t, []string{"eval", "train", "gradients"}, r.Scope.Modes)
	assert.Equal(t, []string{"clip"}, r.Scope.Unseen, "no score comes near it")

	for class, want := range map[string]struct{ id, inCase, line string }{
		"DerivedWidth":     {"attention-scale", "other-head-width", ""},
		"Unconditioned":    {"", "with-style", ""},
		"OneDocument":      {"", "with-cu_seqlens", ""},
		"WrongSecond":      {conformance.Unexplained, "causal", ""},
		"QuickInInference": {conformance.Unexplained, "no-grad", "hardswish"},
		"WrongBackward":    {conformance.Unexplained, "gradients", "saved_tensors"},
		"DropsUntilEval":   {"state-leak", "", ""},
	} {
		t.Run(class, func(t *testing.T) {
			r := comparison{reference: kinds + "Mixer", class: kinds + class, set: set}.review(t)
			require.Equal(t, conformance.VerdictFail, r.Verdict)
			assert.Contains(t, r.Findings[0].ID, want.id)
			assert.Contains(t, r.Findings[0].Case, want.inCase)
			assert.Contains(t, r.Findings[0].Source.Text, want.line)
		})
	}
}

func TestAPortIsBuiltWithNoFlags(t *testing.T) {
	for _, class := range []string{"ByExample", "ByUnusualNames", "OneAtATime"} {
		r := comparison{reference: built + "Stack", class: built + class, set: "d_model=32,nhead=2,seq=9"}.review(t)
		assert.Equal(t, conformance.VerdictPass, r.Verdict, "%s: %+v", class, r.Findings)
	}
	r := comparison{reference: built + "small", class: built + "small", set: "seq=9"}.review(t)
	assert.Equal(t, []any{conformance.VerdictPass, 16}, []any{r.Verdict, r.Scope.MaxDModel})
}

func TestTablesMayComeSineFirst(t *testing.T) {
	r, err := subject{class: "against/built.py:Turned"}.review(t)
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, r.Verdict, "%+v", r.Findings)
}

func TestWhatCannotBeBuiltIsNoVerdictAndSaysWhatToType(t *testing.T) {
	compare := func(class, against string, fields map[string]string) error {
		reference, err := pyclass.ParseReference(built + against)
		require.NoError(t, err)
		reference.Fields = fields
		port, err := pyclass.ParseClass(built + class)
		require.NoError(t, err)
		_, err = sharedPython(t).Compare(reference, &port, suite.Settings{}.With("d_model", 32).With("seq", 9), filepath.Join(t.TempDir(), "cases"))
		return err
	}
	assert.ErrorContains(t, compare("OtherRank", "Stack", nil), "the reference's downs.0.weight is [20, 32], and the class's downs.0.weight is [28, 32]")
	require.NoError(t, compare("OtherRank", "Stack", map[string]string{"rank": "28"}))
	assert.ErrorContains(t, compare("Stack", "Stack", map[string]string{"rang": "28"}), "no field of that name")
	assert.ErrorContains(t, compare("Huge", "Stack", nil), "needs smaller sizes")
	assert.ErrorContains(t, compare("Stack", "Unbuildable", nil), "--against-new 'Unbuildable(dim=d_model, heads=nhead, recipe=...)'")

	_, err := pyclass.ParseClass("port.ipynb:Block")
	assert.ErrorContains(t, err, "is a notebook")
}
