package diff_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/diff"
)

// regenerated is a copy of the embedded fixtures, to be changed as another run of dump might have changed it.
type regenerated struct {
	t        *testing.T
	files    fstest.MapFS
	manifest suite.Manifest
	entry    *suite.Entry // a case with dropout masks
}

func regenerate(t *testing.T) *regenerated {
	manifest, err := suite.ReadManifest(fixtures.FS)
	require.NoError(t, err)
	r := &regenerated{t: t, files: fstest.MapFS{}, manifest: manifest}
	for name := range manifest.Files {
		data, err := os.ReadFile(filepath.Join("../../../fixtures", name))
		require.NoError(t, err)
		r.files[name] = &fstest.MapFile{Data: data}
	}
	r.entry = &manifest.Cases[slices.IndexFunc(manifest.Cases, func(e suite.Entry) bool { return e.Config.DropsOut() })]
	return r
}

// change alters the first value of a tensor, and keeps the manifest true.
func (r *regenerated) change(file, name string, alter func(float64) float64) {
	opened, err := tensorfile.OpenFS(r.files, file)
	require.NoError(r.t, err)
	values, err := tensorfile.Values[float64](opened.Tensors[name])
	require.NoError(r.t, err, name)
	values.Data[0] = alter(values.Data[0])
	if dtype := opened.Tensors[name].DType; dtype.IsFloat() {
		opened.Tensors[name] = tensorfile.From(values).As(dtype)
	} else {
		mask, err := tensorfile.Values[bool](tensorfile.From(values))
		require.NoError(r.t, err)
		opened.Tensors[name] = tensorfile.From(mask)
	}
	path := filepath.Join(r.t.TempDir(), "changed")
	require.NoError(r.t, tensorfile.Save(path, opened.Tensors))
	r.files[file].Data, err = os.ReadFile(path)
	require.NoError(r.t, err)
	r.manifest.Files[file] = fmt.Sprintf("%x", sha256.Sum256(r.files[file].Data))
	delete(r.manifest.Files, strings.TrimSuffix(file, "safetensors")+"pt")
}

func (r *regenerated) changeCase(name string, alter func(float64) float64) {
	r.change(r.entry.Group+".safetensors", r.entry.Name+"."+name, alter)
}

func (r *regenerated) compare(only suite.Filter) *conformance.Report {
	text, err := json.Marshal(r.manifest)
	require.NoError(r.t, err)
	r.files[suite.ManifestName] = &fstest.MapFile{Data: text}
	report, err := diff.Fixtures(r.t.Context(), os.DirFS("../../../fixtures"), r.files, only, func(int64) {})
	require.NoError(r.t, err)
	return report
}

func add(amount float64) func(float64) float64 { return func(v float64) float64 { return v + amount } }

func flip(v float64) float64 { return 1 - v }

func TestTheSameFixtures(t *testing.T) {
	report := regenerate(t).compare(func(*suite.Case) bool { return true })
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Greater(t, report.Passed, 1000)
	assert.Empty(t, report.Tensors)
}

func TestChangedFixtures(t *testing.T) {
	const recorded = "checkpoints/gpt2/recorded.safetensors"
	for name, c := range map[string]struct {
		change          func(*regenerated)
		failed, skipped int
		says            string
	}{
		"rounding": {func(r *regenerated) {
			r.changeCase("float32.output", func(v float64) float64 { return float64(math.Nextafter32(float32(v), 99)) })
			r.changeCase("float64.output", add(1e-15))
			r.change(recorded, "output.float32", add(2e-7))
		}, 0, 0, "only by rounding"},
		"behaviour":                 {func(r *regenerated) { r.changeCase("float32.output", add(1e-3)) }, 1, 0, `"stage":"output"`},
		"float32 noise in float64":  {func(r *regenerated) { r.changeCase("float64.output", add(1e-7)) }, 1, 0, `"stage":"output"`},
		"a checkpoint's behaviour":  {func(r *regenerated) { r.change(recorded, "output.float64", add(1e-7)) }, 1, 0, `"stage":"output.float64"`},
		"an input":                  {func(r *regenerated) { r.changeCase("inputs.src", add(1e-6)) }, 2, 0, "input src differs"},
		"a mask in one environment": {func(r *regenerated) { r.changeCase("inputs.keep.dropout", flip) }, 2, 0, "input keep.dropout differs"},
		"a mask in another": {func(r *regenerated) {
			r.changeCase("inputs.keep.dropout", flip)
			r.manifest.Environment.Torch = "9.0"
		}, 0, 2, "drew different dropout masks"},
		"a weight": {func(r *regenerated) {
			r.change("weights.safetensors", r.entry.Weights+".norm1.bias", add(1e-6))
		}, 2, 0, "weight norm1.bias differs"},
		"a setting": {func(r *regenerated) { r.entry.Config.Dropout = 0.77 }, 2, 0, "against 0.77"},
		"a case that no longer runs": {func(r *regenerated) {
			r.manifest.Skipped = []suite.Unrecorded{{Name: r.entry.Name, Reason: "it raised"}}
			r.entry.Name = "renamed"
		}, 2, 0, "B could not record it: it raised"},
		"a checksum": {func(r *regenerated) { r.manifest.Files["weights.pt"] = "00" }, 1, 0, "does not match its checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			r := regenerate(t)
			chosen := r.entry.Name
			c.change(r)
			report := r.compare(func(c *suite.Case) bool { return c.Name == chosen || c.Name == "transformers-gpt2" })
			assert.Equal(t, []int{c.failed, c.skipped}, []int{report.Failed, report.Skipped})
			assert.Equal(t, c.failed == 0, report.Verdict == conformance.VerdictPass)
			cases, err := json.Marshal(report.Cases)
			require.NoError(t, err)
			assert.Contains(t, report.Summary+string(cases), c.says)
		})
	}
}
