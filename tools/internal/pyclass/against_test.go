package pyclass_test

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
	"github.com/torchparity/torchparity/tools/testenv"
)

// Sizes that are pinned leave out the real ones, which take most of a review's time.
const pinned = "d_model=32,nhead=4,num_kv_heads=2,dim_feedforward=24,seq=9"

// comparison is a review against a class of testdata/against/reference.py. The candidate is a class, or else
// program.py with a fault.
type comparison struct {
	reference, class, fault, set, allow string
	// isApart gives it an interpreter of its own, for a class that changes that.
	isApart bool
}

func (c comparison) review(t *testing.T) *conformance.Report {
	t.Helper()
	if !strings.Contains(c.reference, ":") {
		c.reference = "testdata/against/reference.py:" + c.reference
	}
	reference, err := pyclass.ParseReference(c.reference)
	require.NoError(t, err)
	var class *pyclass.Class
	if c.class != "" {
		parsed, err := pyclass.ParseClass(c.class)
		require.NoError(t, err)
		class = &parsed
	}
	settings, err := suite.ParseSettings(strings.TrimPrefix(cmp.Or(c.set, pinned), "none"))
	require.NoError(t, err)
	dir := filepath.Join(t.TempDir(), "cases")
	python := sharedPython(t)
	if c.isApart {
		python = pyclass.Start(t.Context(), testenv.Python(t), 0, nil, nil)
		defer python.Close()
	}
	compared, err := python.Compare(reference, class, settings, dir)
	require.NoError(t, err)
	recorded, err := suite.Load(os.DirFS(dir))
	require.NoError(t, err)
	defer recorded.Close()

	var impl conformance.Implementation = compared
	if class == nil {
		impl = &subprocess.Command{Args: []string{testenv.Python(t), "-B", "testdata/against/program.py", c.fault}}
	}
	options := conformance.ReviewOptions{
		Cases: recorded.Cases, Settings: settings, Against: conformance.AgainstOf(recorded.Manifest), Allow: strings.Fields(c.allow),
	}
	report, err := conformance.Review(t.Context(), impl, compared.Options(options))
	require.NoError(t, err)
	return report
}

// planted writes a file of testdata/against with some texts replaced, and returns its path.
func planted(t *testing.T, file string, oldAndNew ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", "against", file))
	require.NoError(t, err)
	for i := 0; i < len(oldAndNew); i += 2 {
		require.Equal(t, 1, strings.Count(string(text), oldAndNew[i]), oldAndNew[i])
	}
	path := filepath.Join(t.TempDir(), "planted.py")
	require.NoError(t, os.WriteFile(path, []byte(strings.NewReplacer(oldAndNew...).Replace(string(text))), 0o666))
	return path
}

func TestAPortInAnotherStylePassesAtRealSizes(t *testing.T) {
	r := comparison{reference: "Layer", class: "testdata/against/port.py:Port", set: "none"}.review(t)
	require.Equal(t, conformance.VerdictPass, r.Verdict, "%+v", r.Findings)
	assert.Equal(t, [5]int{4133, 35, 1024, 32, 128}, [5]int{r.Scope.MaxLength, r.Scope.MaxBatch, r.Scope.MaxDModel, r.Scope.MaxHeads, r.Scope.MaxHeadWidth})
	assert.NotContains(t, r.Scope.Untried, "padding on the left")
	assert.Contains(t, r.WeightMap, conformance.WeightRole{Name: "attention.k_proj.weight", Source: "mix transposed[32:64]"})
	assert.Contains(t, r.Design.Adapted[0], "eps=1e-06 in place of its default 1e-05")
}

func TestABugInAPortIsPutAtItsLine(t *testing.T) {
	for _, bug := range []struct{ old, new, id string }{
		{"/ math.sqrt(self.size)", "/ math.sqrt(dim)", "attention-scale"},
		{".triu(-5)", ".triu(-6)", "sliding-window"},
		{"10000.0 **", "500.0 **", "rope-base"},
		{"t.repeat_interleave(self.heads // self.kv_heads, 1)", "t.repeat(1, self.heads // self.kv_heads, 1, 1)", "gqa-head-order"},
		{"turn(self.ln_k(k), angles)", "turn(k, angles)", "qk-norm"},
		{"self.valve(y)", "self.valve(x)", conformance.ReferenceEdit},
		{"x = x + self.out", "x = y + self.out", "residual-from-normed"},
		{"F.gelu(bent)", `F.gelu(bent, approximate="tanh")`, "gelu-tanh"},
		{"F.gelu(bent)", "F.gelu(bent).clamp(max=1.5)", conformance.Unexplained},
	} {
		t.Run(bug.new, func(t *testing.T) {
			r := comparison{reference: "Layer", class: planted(t, "port.py", bug.old, bug.new) + ":Port"}.review(t)
			require.Equal(t, conformance.VerdictFail, r.Verdict)
			f := r.Findings[0]
			assert.Equal(t, bug.id, f.ID, f.Summary)
			assert.Contains(t, f.Source.Text, bug.new)
			assert.Equal(t, "reference.py", filepath.Base(f.ReferenceSource.File))
			assert.Equal(t, bug.id != conformance.Unexplained, strings.Contains(r.Proof, "on all"), r.Proof)
		})
	}
}

func TestThreeFaultsAreNamedAtOnce(t *testing.T) {
	file := planted(t, "port.py", "a * cos - b * sin, a * sin + b * cos", "a * cos + b * sin, b * cos - a * sin",
		"/ math.sqrt(self.size)", "/ self.size", "F.gelu(bent)", "F.silu(bent)")
	r := comparison{reference: "Layer", class: file + ":Port"}.review(t)
	assert.Equal(t, []string{"rope-direction", "attention-scale", "activation-swapped"}, findingIDs(r))
}

func TestAWeightWithNoPairIsAFinding(t *testing.T) {
	r := comparison{reference: "Layer", class: planted(t, "port.py", "(dim, dim, bias=False", "(dim, dim") + ":Port"}.review(t)
	require.Contains(t, findingIDs(r), conformance.WeightUnmatched)
	assert.Contains(t, r.Findings[0].Summary, "out.bias")
	assert.Contains(t, r.Findings[0].Source.Text, "self.out(merged)")
}

func TestAnotherCommitIsGivenTheSameWeightsAndArguments(t *testing.T) {
	for _, change := range []struct{ class, old, new string }{
		{"Layer", "hidden | padding[", "hidden | ~padding["},
		{"Layer", "eps=1e-6", "eps=1e-5"},
		{"Layer", "F.gelu(self.gate_proj(normed)) * self.up_proj(normed)", "F.gelu(self.up_proj(normed)) * self.gate_proj(normed)"},
		{"Patches", ".mean(1)", "[:, 0]"},
	} {
		class := planted(t, "reference.py", change.old, change.new) + ":" + change.class
		assert.Equal(t, conformance.VerdictFail, comparison{reference: change.class, class: class}.review(t).Verdict, change.new)
	}
}

func TestPaddedPositionsAreOnlyANote(t *testing.T) {
	file := planted(t, "port.py", "return x + self.shrink", "return x + (0 if keep is None else 7 * ~keep[..., None]) + self.shrink")
	r := comparison{reference: "Layer", class: file + ":Port"}.review(t)
	assert.Equal(t, conformance.VerdictPass, r.Verdict)
	assert.Contains(t, strings.Join(r.Notes, "\n"), "differ at padded positions")
}

func TestAnAllowedEditPassesAndNothingElseDoes(t *testing.T) {
	tanh := []string{"F.gelu(bent)", `F.gelu(bent, approximate="tanh")`}
	c := comparison{reference: "Layer", class: planted(t, "port.py", tanh...) + ":Port", allow: "gelu-tanh"}
	assert.Equal(t, conformance.VerdictPass, c.review(t).Verdict)
	c.class = planted(t, "port.py", append(tanh, ".triu(-5)", ".triu(-6)")...) + ":Port"
	assert.Equal(t, conformance.VerdictFail, c.review(t).Verdict)
}

func TestHalfPrecisionAgainstAModule(t *testing.T) {
	c := comparison{reference: "Layer", class: "testdata/against/reference.py:Layer", set: pinned + ",dtype=bfloat16"}
	r := c.review(t)
	assert.Equal(t, conformance.VerdictPass, r.Verdict)
	assert.Equal(t, []string{"bfloat16"}, r.Scope.DTypes)
	c.class = planted(t, "reference.py", "self.rotate(self.k_norm(k))", "self.rotate(k)") + ":Layer"
	assert.Equal(t, "qk-norm", c.review(t).Findings[0].ID)
}

func TestAProgramIsToldItsLayer(t *testing.T) {
	const set = "d_model=32,nhead=4,dim_feedforward=24,seq=9"
	assert.Equal(t, conformance.VerdictPass, comparison{reference: "Model", set: set}.review(t).Verdict)

	r := comparison{reference: "Model", set: set, fault: "model.layers[1].attention.scaling = 0.25"}.review(t)
	require.Equal(t, []string{"attention-scale"}, findingIDs(r))
	assert.Equal(t, "layers.1.attention", r.Findings[0].Stage)
	assert.Equal(t, "as if `scaling` were 0.25, in layers.1 only", r.Findings[0].Summary)

	// No edit gives this. The program's own tensors say where it is, or else the weights that it needs.
	for _, before := range []string{"give_layers(); ", ""} {
		r = comparison{reference: "Model", set: set, fault: before + "model.layers[1].up_proj.weight.data[3] = 0"}.review(t)
		require.Equal(t, []string{conformance.Unexplained}, findingIDs(r))
		assert.Equal(t, "layers.1", r.Findings[0].Stage)
	}
}

func TestOnlyATieOfARouterIsExcused(t *testing.T) {
	for class, want := range map[string]conformance.Verdict{"Tied": conformance.VerdictPass, "Wrong": conformance.VerdictFail} {
		t.Run(class, func(t *testing.T) {
			const file = "testdata/against/ties.py:"
			r := comparison{reference: file + class + "Reference", class: file + class, set: "d_model=16"}.review(t)
			assert.Equal(t, want, r.Verdict, "%+v", r.Findings)
			isExcused := func(c conformance.CaseResult) bool { return strings.Contains(c.Message, "tie") }
			assert.Equal(t, want == conformance.VerdictPass, slices.ContainsFunc(r.Cases, isExcused))
		})
	}
}
