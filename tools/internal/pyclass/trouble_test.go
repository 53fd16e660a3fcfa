package pyclass_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

const (
	cachedLayer = "testdata/against/corpus/cached.py:Layer"
	scoresLine  = "scores = q @ k.mT / math.sqrt(self.width)"
	// wrongWhenLong is a fault that only the extreme cases show.
	wrongWhenLong = "scores = q @ k.mT / math.sqrt(self.width + (length > 200))"
)

// first puts a statement at the start of forward.
func first(statement string) []string {
	return []string{shapeLine, shapeLine + "\n        " + statement}
}

func againstCached(t *testing.T, c comparison, oldAndNew ...string) *conformance.Report {
	t.Helper()
	c.reference, c.class = cachedLayer, planted(t, "corpus/cached.py", oldAndNew...)+":Layer"
	if c.set == "" {
		c.set = ungroupedWidths
	}
	return c.review(t)
}

func skipEndings(r *conformance.Report) (all []conformance.Ending) {
	for _, skip := range r.Skips {
		all = append(all, skip.Ending)
	}
	return all
}

func TestAnErrorIsALimitOnlyIfItMarksOne(t *testing.T) {
	for _, test := range []struct {
		statement string
		ending    conformance.Ending
		limit     string
	}{
		{"assert length <= 128", conformance.Declined, "lengths above 125"},
		{"x = x + torch.zeros(256, 1)[:length]", conformance.Limited, "lengths above 253"},
		{"x = x + torch.zeros(8, 1, 1)[:batch]", conformance.Limited, "batches above 3"},
		{"x.numpy(force=True).view('float32').reshape(x.shape)", conformance.Limited, "float64"},
		{"length > 2000 and __import__('os')._exit(137)", conformance.Limited, "lengths above 1021"},
	} {
		t.Run(test.statement, func(t *testing.T) {
			r := againstCached(t, comparison{}, first(test.statement)...)
			require.Equal(t, conformance.VerdictPass, r.Verdict, "%+v", r.Findings)
			assert.Contains(t, skipEndings(r), test.ending)
			assert.Equal(t, []string{test.limit}, r.Scope.Limits)
		})
	}
	for _, statement := range []string{
		"assert x.abs().max() < 50",
		"x = x.squeeze(1).view(batch, length, x.squeeze(1).shape[2])",
		"x.unflatten(1, (-1, min(length, 100)))",
	} {
		t.Run(statement, func(t *testing.T) {
			r := againstCached(t, comparison{}, first(statement)...)
			require.Equal(t, []string{"raises"}, findingIDs(r))
			assert.Equal(t, statement, r.Findings[0].Source.Text)
		})
	}
}

func TestASettingThatDemandsACaseMakesItsLimitAFailure(t *testing.T) {
	r := againstCached(t, comparison{set: ungroupedWidths + ",seq=300"}, first("x = x + torch.zeros(256, 1)[:length]")...)
	assert.Equal(t, []string{"raises"}, findingIDs(r))
}

func TestAnAllowedErrorHidesNothingElse(t *testing.T) {
	crash, allowing := first("assert x.abs().max() < 50"), comparison{allow: "raises"}
	r := againstCached(t, allowing, crash...)
	assert.Equal(t, conformance.VerdictPass, r.Verdict)
	assert.Equal(t, []string{"large activations"}, r.Scope.Limits)
	assert.Equal(t, conformance.VerdictFail, againstCached(t, allowing, append(crash, scoresLine, wrongWhenLong)...).Verdict)
}

func TestAKilledClassIsStillJudgedOnTheOtherCases(t *testing.T) {
	r := againstCached(t, comparison{}, append(first("batch > 30 and __import__('os')._exit(137)"), scoresLine, wrongWhenLong)...)
	assert.Equal(t, conformance.VerdictFail, r.Verdict)
	assert.Contains(t, skipEndings(r), conformance.Limited)
}

func TestAClassCannotChangeItsReference(t *testing.T) {
	patch := "super().__init__()\n        F.gelu = F.silu"
	c := comparison{set: ungrouped, allow: "activation-swapped", isApart: true}
	r := againstCached(t, c, "super().__init__()", patch)
	assert.Equal(t, []string{"activation-swapped"}, findingIDs(r))
	assert.Contains(t, strings.Join(r.Notes, "\n"), "changes the reference")
}

func TestNaNAtPaddingFailsWhereTheReferenceIsFinite(t *testing.T) {
	file := planted(t, "corpus/cached.py", "torch.finfo(x.dtype).min", "-math.inf") + ":Layer"
	r := comparison{reference: cachedLayer, class: file, set: ungrouped}.review(t)
	require.Equal(t, []string{"nan-at-padding"}, findingIDs(r))
	assert.Contains(t, r.Findings[0].Source.Text, "softmax")
	assert.Equal(t, conformance.VerdictPass, comparison{reference: file, class: file, set: ungrouped}.review(t).Verdict)
}

func TestACheckThatTheReferenceFailsAccusesNobody(t *testing.T) {
	file := planted(t, "corpus/cached.py", "k.shape[2] - length", "k.shape[2] - length if length == 1 else 0") + ":Layer"
	r := comparison{reference: file, class: file, set: ungrouped}.review(t)
	assert.Equal(t, conformance.VerdictPass, r.Verdict)
	assert.Equal(t, "its cache in pieces of 3+2+1+3 tokens", r.Scope.Excused[0])

	worse := planted(t, "corpus/cached.py", "k.shape[2] - length", "0") + ":Layer"
	assert.Equal(t, []string{"cache-mismatch"}, findingIDs(comparison{reference: file, class: worse, set: ungrouped}.review(t)))
}

func TestACacheThatIsNeverLookedAtIsAFinding(t *testing.T) {
	r := againstCached(t, comparison{set: ungrouped}, "if past_key_value is not None:", "if False:", ", (k, v)", "")
	assert.Equal(t, []string{"cache-mismatch"}, findingIDs(r))
}

func TestAPortThatWritesIntoItsInputGetsANote(t *testing.T) {
	r := againstCached(t, comparison{set: ungrouped}, "x = x + self.drop(self.out(", "x += self.drop(self.out(")
	assert.Equal(t, conformance.VerdictPass, r.Verdict)
	assert.Contains(t, strings.Join(r.Notes, "\n"), "writes into its input")
}

func TestTheReferenceIsMadeCausalOnlyOnRequest(t *testing.T) {
	c := comparison{reference: "torch.nn:TransformerEncoderLayer", set: ungrouped}
	c.class = planted(t, "corpus/cached.py", "F.gelu", "F.relu", "normed = self.norm1(x)", "normed = x",
		"x = x + self.drop(self.out(context.transpose(1, 2).reshape(batch, length, d_model)))",
		"x = self.norm1(x + self.out(context.transpose(1, 2).flatten(2)))", "self.up(self.norm2(x))", "self.up(x)",
		"x + self.drop(self.down(self.drop(wide))), (k, v)", "self.norm2(x + self.down(wide)), (k, v)") + ":Layer"
	r := c.review(t)
	require.Equal(t, conformance.VerdictFail, r.Verdict)
	assert.Equal(t, "causal=true", r.Findings[0].Setting)
	c.set += ",causal=true"
	assert.Equal(t, conformance.VerdictPass, c.review(t).Verdict)
}

func TestALastNameThatBothSidesHaveIsAClaim(t *testing.T) {
	gated := func(holder, product string) string {
		return planted(t, "gated.py", "self.feed_forward =", "self."+holder+" =", "m = self.feed_forward", "m = self."+holder,
			"F.silu(m.w1(x)) * m.w3(x)", product) + ":Block"
	}
	c := comparison{reference: "testdata/against/gated.py:Block", set: "d_model=8,dim_feedforward=12,seq=9"}
	c.class = gated("mlp", "m.w3(x) * F.silu(m.w1(x))")
	assert.Equal(t, conformance.VerdictPass, c.review(t).Verdict)
	c.class = gated("mlp", "F.silu(m.w3(x)) * m.w1(x)")
	assert.Equal(t, conformance.VerdictFail, c.review(t).Verdict)
}
