package spec_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func recorded(t testing.TB, pattern string) []*suite.Case {
	t.Helper()
	glob, err := suite.Glob(pattern)
	require.NoError(t, err)
	s, err := suite.Load(fixtures.FS, glob)
	require.NoError(t, err)
	require.NotEmpty(t, s.Cases)
	return s.Cases
}

func load(t testing.TB, c *suite.Case) *spec.Case {
	t.Helper()
	loaded, err := new(spec.Loader).Load(c)
	require.NoError(t, err)
	return loaded
}

func TestSpecMatchesEveryFixture(t *testing.T) {
	for _, c := range recorded(t, "*") {
		result, err := spec.Run(load(t, c), spec.Options{Stages: true, Gradients: true})
		require.NoError(t, err, c.ID())
		for _, want := range c.Expected {
			got := result.Tensors[want.Name]
			require.Truef(t, got.Shape.Equal(want.Value.Shape) && len(got.Data) > 0, "%s: %s has shape %v", c.ID(), want.Name, got.Shape)
			_, diff, threshold := want.Worst(got.Data)
			assert.True(t, diff <= threshold, "%s: %s is off by %g", c.ID(), want.Name, diff)
		}
		assert.Equal(t, c.HasTag(suite.FullyMaskedRows), result.Emptied, c.ID())
	}
}

func TestShapesAreThoseOfEveryFixture(t *testing.T) {
	for _, c := range recorded(t, "*") {
		want := map[string]tensor.Shape{}
		for name, w := range c.Weights {
			want[name] = w.Shape
		}
		got := map[string]tensor.Shape{}
		for _, p := range c.Config.Model().Params() {
			got[p.Path] = p.Shape
		}
		require.Equal(t, want, got, c.ID())
		require.NoError(t, c.Config.Model().Validate(), c.ID())
	}
}

// Thresholds at sizes without a fixture rest on the spec's rounding being like PyTorch's.
func TestOwnErrorIsNearPyTorchs(t *testing.T) {
	var ratios []float64
	for _, c := range recorded(t, "*") {
		want, _ := c.Expect(suite.Output)
		if c.Config.DType != suite.Float32 || want.OwnError == 0 || c.Config.DModel == 1 || c.Group == "encoder" || c.Group == "decoder" {
			continue
		}
		expected, err := spec.Expect(load(t, c), spec.Options{}, false)
		require.NoError(t, err)
		ratios = append(ratios, expected[0].OwnError/want.OwnError)
	}
	slices.Sort(ratios)
	t.Logf("the spec's own error over PyTorch's: least %.2f, median %.2f, most %.2f", ratios[0], ratios[len(ratios)/2], ratios[len(ratios)-1])
	assert.InDelta(t, 1, ratios[len(ratios)/2], 0.5)
	assert.Greater(t, ratios[0], 1.0/8)
	assert.Less(t, ratios[len(ratios)-1], 8.0)
}

func TestGradientsComeInBackwardOrder(t *testing.T) {
	result, err := spec.Run(load(t, recorded(t, "gradients-decoder-post-nomask")[0]), spec.Options{Gradients: true})
	require.NoError(t, err)
	var owners []string
	for _, name := range result.Names[1:] {
		owners = append(owners, strings.Split(name, ".")[1])
	}
	assert.Equal(t, []string{"norm3", "linear2", "linear1", "norm2", "multihead_attn", "memory", "norm1", "self_attn", "tgt"},
		slices.Compact(owners))
}

func TestBrokenCasesAreErrors(t *testing.T) {
	for problem, breakCase := range map[string]func(*spec.Case){
		"linear1.weight is missing": func(c *spec.Case) { delete(c.Weights, "linear1.weight") },
		"src is missing":            func(c *spec.Case) { delete(c.Inputs, "src") },
		"three axes":                func(c *spec.Case) { c.Inputs["src"] = spec.Zeros(4, 12) },
		"a mask does not fit":       func(c *spec.Case) { c.Inputs["src_mask"] = spec.Zeros(1, 2) },
		"cannot multiply":           func(c *spec.Case) { c.Weights["linear2.weight"] = spec.Zeros(3, 3) },
	} {
		c := load(t, recorded(t, "encoder-pre-gelu-nomask-eval")[0])
		breakCase(c)
		_, err := spec.Run(c, spec.Options{})
		assert.ErrorContains(t, err, problem)
	}
}

func BenchmarkSmallDecoder(b *testing.B) {
	c := load(b, recorded(b, "decoder-pre-gelu-causal-eval")[0])
	for b.Loop() {
		_, _ = spec.Run(c, spec.Options{})
	}
}
