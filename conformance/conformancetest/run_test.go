package conformancetest_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/conformancetest"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensor"
)

type testCase = conformancetest.Case[float32]

// recorder stands in for the user's *testing.T.
type recorder struct {
	testing.TB
	failed bool
	text   string
}

func (r *recorder) Log(args ...any)   { r.text += fmt.Sprint(args...) }
func (r *recorder) Error(args ...any) { r.failed, r.text = true, r.text+fmt.Sprint(args...) }
func (r *recorder) Fatalf(format string, args ...any) {
	r.Error(fmt.Sprintf(format, args...))
}

func run(t *testing.T, block func(*testCase) []float32, with ...conformancetest.Option) *recorder {
	r := &recorder{TB: t}
	conformancetest.Run(r, block, append(with, conformancetest.Set(settings))...)
	return r
}

func TestACorrectBlockPassesAndItsSkipsAreListed(t *testing.T) {
	r := run(t, forward)
	assert.False(t, r.failed, r.text)
	assert.Contains(t, r.text, "the block takes no src_mask")
	assert.Contains(t, r.text, "the block is float32")
}

func TestMaskSumsEveryKindOfMask(t *testing.T) {
	conformancetest.Run(t, func(c *testCase) (output []float32) {
		c.AcceptOnly("src", "src_mask", "src_key_padding_mask")
		block, masks, size := load(c), c.Mask("src"), c.NHead*c.Len*c.Len
		for sequence := range slices.Chunk(c.Input("src"), c.Len*c.DModel) {
			var mask []float32
			if masks != nil {
				mask, masks = masks[:size], masks[size:]
			}
			output = append(output, block.Forward(sequence, mask)...)
		}
		return output
	}, conformancetest.Set(settings))
}

func TestSetFixesTheSizes(t *testing.T) {
	conformancetest.Run(t, func(c *testCase) []float32 {
		require.Equal(t, []int{40, 5, 56}, []int{c.DModel, c.NHead, c.DimFeedforward})
		return forward(c)
	}, conformancetest.Set(settings), conformancetest.Set("d_model=40,nhead=5,dim_feedforward=56,seq=9"))
}

func TestFixturesReplacesTheCases(t *testing.T) {
	r := run(t, forward, conformancetest.Fixtures(fixtures.FS), conformancetest.Set("d_model=64,seq=12"))
	assert.False(t, r.failed, r.text)
	r = run(t, forward, conformancetest.Fixtures(fstest.MapFS{}))
	assert.True(t, r.failed)
	assert.Contains(t, r.text, "manifest")
}

// withoutValueBias reads the fused bias in parts, and forgets one.
func withoutValueBias(c *testCase) (output []float32) {
	c.AcceptOnly("src")
	linear := func(name string) Layer { return Layer{c.Transposed(name + ".weight"), c.Weight(name + ".bias")} }
	block := Block{
		Width: c.DModel, Heads: c.NHead, Eps: c.LayerNormEps, Q: linear("self_attn.q_proj"), K: linear("self_attn.k_proj"),
		V:   Layer{c.Transposed("self_attn.v_proj.weight"), make([]float32, c.DModel)},
		Out: linear("self_attn.out_proj"), Up: linear("linear1"), Down: linear("linear2"), Norm1: linear("norm1"), Norm2: linear("norm2"),
	}
	for sequence := range slices.Chunk(c.Input("src"), c.Len*c.DModel) {
		output = append(output, block.Forward(sequence, nil)...)
	}
	return output
}

func TestAFaultIsNamedWithTheWeightNeverRead(t *testing.T) {
	r := run(t, withoutValueBias)
	assert.True(t, r.failed)
	assert.Contains(t, r.text, "bias-dropped")
	assert.Contains(t, r.text, "Never read: self_attn.v_proj.bias\n")

	r = run(t, withoutValueBias, conformancetest.Allow("bias-dropped"), conformancetest.Set("seq=6"))
	assert.False(t, r.failed, r.text)
}

func TestTroubleFailsTheTestWithItsCause(t *testing.T) {
	for want, block := range map[string]func(*testCase) []float32{
		`(?s)panic: runtime error: index out of range.*run_test.go:\d+`: func(c *testCase) []float32 { return []float32{c.Input("tgt")[0]} },
		`no weight "ln1.weight"; it has linear1`:                        func(c *testCase) []float32 { return c.Weight("ln1.weight") },
		`output has shape \[1\], and must have shape`:                   func(*testCase) []float32 { return []float32{1} },
		`out of memory`: func(c *testCase) []float32 { c.Fail(errors.New("out of memory")); return forward(c) },
		`could not run`: func(c *testCase) []float32 { c.Skip("not today"); return forward(c) },
	} {
		r := run(t, block)
		assert.True(t, r.failed, want)
		assert.Regexp(t, want, r.text)
		assert.NotContains(t, r.text, "run.go")
	}
	assert.Contains(t, run(t, forward, conformancetest.Set("heads=3")).text, `unknown key "heads"`)
}

// Handing PyTorch's own results back, split and turned, checks that each is put where the comparison looks for it.
func TestEveryKindOfAnswerReachesTheComparison(t *testing.T) {
	recorded, err := suite.Load(fixtures.FS, func(c *suite.Case) bool { return !c.Config.IsBasic() && c.Config.DType == suite.Float64 })
	require.NoError(t, err)
	defer recorded.Close()
	next := 0
	r, err := conformance.CheckStages(t.Context(), conformancetest.Func[float64](func(c *conformancetest.Case[float64]) (output []float64) {
		next++
		for _, expected := range recorded.Cases[next-1].Expected {
			name, isGradient := strings.CutPrefix(expected.Name, "grad.")
			switch data := expected.Value.Data; {
			case name == suite.Output:
				output = data
			case !isGradient:
				c.Record(name, data)
			case !strings.Contains(name, "in_proj_"):
				c.Gradient(name, data)
			default:
				for _, part := range []string{"q_proj.", "k_proj.", "v_proj."} {
					part = strings.Replace(name, "in_proj_", part, 1)
					shape := tensor.Shape(c.Shape(part))
					c.TransposedGradient(part, turn(data[:shape.Len()], shape[0]))
					data = data[shape.Len():]
				}
			}
		}
		return output
	}), recorded.Cases)
	require.NoError(t, err)
	for _, c := range r.Cases {
		assert.Equal(t, conformance.Passed, c.Status, "%s: %s", c.Name, c.Message)
	}
}

func turn(matrix []float64, rows int) (turned []float64) {
	for column := range len(matrix) / rows {
		for row := range slices.Chunk(matrix, len(matrix)/rows) {
			turned = append(turned, row[column])
		}
	}
	return turned
}

func TestGradientsAsksForThem(t *testing.T) {
	r := run(t, forward, conformancetest.Gradients())
	assert.True(t, r.failed)
	assert.Contains(t, r.text, "grad.")
}
