package pyclass_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

// agreement is corpus/cached.py with some texts replaced, and what both engines must say of it.
type agreement struct {
	name      string
	oldAndNew []string
	// id is the finding, or empty for a correct candidate.
	id string
	// also is a second finding that is true as well. An engine may leave it out.
	also string
	// far lets both reviews go on to long sequences.
	far bool
}

const shapeLine = "batch, length, d_model = x.shape"

var agreements = []agreement{
	{name: "correct"},
	{name: "correct with scaled queries", oldAndNew: []string{"q @ k.mT / math.sqrt(self.width)", "(q * self.width**-0.5) @ k.mT"}},
	{name: "scale of the whole width", id: "attention-scale", oldAndNew: []string{"math.sqrt(self.width)", "math.sqrt(d_model)"}},
	{name: "sees the next token", id: "causal-off-by-one", also: "cache-mismatch", oldAndNew: []string{"+ offset", "+ offset + 1"}},
	{name: "skip from the norm", id: "residual-from-normed", oldAndNew: []string{"x = x + self.drop", "x = normed + self.drop"}},
	{name: "no skip", id: "residual-dropped", oldAndNew: []string{"x = x + self.drop", "x = self.drop"}},
	{name: "tanh GELU", id: "gelu-tanh", oldAndNew: []string{"self.norm2(x)))", `self.norm2(x)), approximate="tanh")`}},
	{name: "sigmoid GELU", id: "gelu-sigmoid", oldAndNew: []string{"F.gelu(", "(lambda h: h * torch.sigmoid(1.702 * h))("}},
	{name: "cached keys as values", id: "cache-mismatch", oldAndNew: []string{"past_key_value[1]", "past_key_value[0]"}},
	{name: "clamped activation", id: conformance.Unexplained, oldAndNew: []string{"self.drop(wide)", "self.drop(wide.clamp(max=1.5))"}},
	{
		name: "state leaks between calls", id: "state-leak", also: "cache-mismatch",
		oldAndNew: []string{
			"normed = self.norm1(x)", "normed = self.norm1(x) * (1 + self.calls / 1000)\n        self.calls += 1",
			"self.width, self.rate =", "self.calls, self.width, self.rate = 0,",
		},
	},
	{
		name: "cache raises on every step", id: "raises",
		oldAndNew: []string{"torch.cat([past_key_value[0], k], 2)", "torch.cat([past_key_value[0], k.squeeze(2)], 2)"},
	},
	{
		name: "mask kept from an earlier call", id: "state-leak",
		oldAndNew: []string{
			"normed = self.norm1(x)", "normed = self.norm1(x)\n        kept = self.masks.get(x.shape)\n" +
				"        key_padding_mask = self.masks[x.shape] = kept if key_padding_mask is None else key_padding_mask",
			"self.width, self.rate =", "self.masks, self.width, self.rate = {},",
		},
	},
	{name: "mask ignores the cached length", id: "cache-mismatch", oldAndNew: []string{"k.shape[2] - length", "0"}},
	{
		name: "padding mask ignored", id: "padding-mask-ignored",
		oldAndNew: []string{"hidden = hidden | key_padding_mask[:, None, None]", "pass"},
	},
	{
		name: "raises on a partial chunk", id: "raises", far: true,
		oldAndNew: []string{
			"context = self.drop(shares) @ v",
			"chunks = self.drop(shares).unflatten(2, (-1, min(length, 64)))\n        context = (chunks @ v[:, :, None]).flatten(2, 3)",
		},
	},
	{
		name: "dropout not rescaled", id: "dropout-unscaled",
		oldAndNew: []string{"F.dropout(x, self.rate, self.training)", "x * (torch.rand_like(x) >= self.rate) if self.training else x"},
	},
	{name: "correct with its own limit", far: true, oldAndNew: []string{shapeLine, shapeLine + "\n        assert length <= 128"}},
}

func (a agreement) alone(t *testing.T, file string) *conformance.Report {
	t.Helper()
	r, err := subject{class: file + ":Layer", far: a.far}.review(t)
	require.NoError(t, err)
	return r
}

func (a agreement) againstTwin(t *testing.T, file string) *conformance.Report {
	t.Helper()
	c := comparison{reference: "testdata/against/corpus/cached.py:Layer", class: file + ":Layer", set: ungrouped}
	if a.far {
		c.set = ungroupedWidths
	}
	return c.review(t)
}

func TestBothEnginesAgree(t *testing.T) {
	for _, a := range agreements {
		t.Run(a.name, func(t *testing.T) {
			file := planted(t, "corpus/cached.py", a.oldAndNew...)
			verdict := conformance.VerdictFail
			if a.id == "" {
				verdict = conformance.VerdictPass
			}
			check := func(t *testing.T, r *conformance.Report) {
				t.Helper()
				assert.Equal(t, verdict, r.Verdict)
				ids := slices.DeleteFunc(findingIDs(r), func(id string) bool { return id == a.also })
				assert.ElementsMatch(t, strings.Fields(a.id), ids, "%+v", r.Findings)
			}
			t.Run("no reference", func(t *testing.T) { check(t, a.alone(t, file)) })
			t.Run("against a twin", func(t *testing.T) { check(t, a.againstTwin(t, file)) })
		})
	}
}
