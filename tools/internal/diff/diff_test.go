package diff_test

import (
	"context"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/diff"
)

const saved = "../../../goblock/tensorfile/testdata/saved/"

var nan, inf = math.NaN(), math.Inf(1)

func vector[T tensor.Element](values ...T) *tensorfile.Tensor {
	return tensorfile.From(tensor.Of(values, len(values)))
}

func random(seed uint64, shape ...int) tensor.Tensor[float32] {
	source, values := rand.New(rand.NewPCG(seed, 0)), tensor.New[float32](shape...)
	for i := range values.Data {
		values.Data[i] = float32(source.NormFloat64())
	}
	return values
}

func compare(t *testing.T, a, b tensorfile.Tensors) *conformance.Report {
	t.Helper()
	report, err := diff.Tensors(t.Context(), a, b, func(int64) {})
	require.NoError(t, err)
	return report
}

// differ compares two tensors that are not identical.
func differ(t *testing.T, a, b *tensorfile.Tensor) conformance.TensorDiff {
	t.Helper()
	report := compare(t, tensorfile.Tensors{"w": a}, tensorfile.Tensors{"w": b})
	require.Len(t, report.Tensors, 1)
	require.Equal(t, string(report.Tensors[0].Status), string(report.Verdict))
	return report.Tensors[0]
}

func openSaved(t *testing.T, name string) tensorfile.Tensors {
	t.Helper()
	file, err := tensorfile.Open(saved + name)
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return file.Tensors
}

func TestFigures(t *testing.T) {
	for name, c := range map[string]struct {
		a, b          *tensorfile.Tensor
		abs, rel, ulp float64
		worst         int
	}{
		"each maximum elsewhere": {vector[float32](8, 1, 0x1p-30), vector[float32](9, 1.5, 0x1p-29), 1, 0.5, 1 << 23, 0},
		"one step":               {vector(0.0, 1), vector(0, 1+0x1p-52), 0x1p-52, 0x1p-52 / (1 + 0x1p-52), 1, 1},
		"across a power of two":  {vector[float32](2 - 0x1p-23), vector[float32](2 + 0x1p-22), 3 * 0x1p-23, 3 * 0x1p-23 / (2 + 0x1p-22), 2, 0},
		"across zero":            {vector[float32](-0x1p-149), vector[float32](0x1p-148), 3 * 0x1p-149, 1.5, 3, 0},
		"the coarser dtype":      {vector(1 + 0x1p-9), vector(1.0).As(tensorfile.BFloat16), 0x1p-9, 0x1p-9 / (1 + 0x1p-9), 0.25, 0},
		"half subnormals":        {vector(0x1p-24).As(tensorfile.Float16), vector(0x1p-14).As(tensorfile.Float16), 1023 * 0x1p-24, 1023.0 / 1024, 1023, 0},
		"infinity":               {vector(inf, 1, inf), vector(inf, 2, 5), inf, inf, inf, 2},
		"integers":               {vector[int64](5, -3), vector[int64](5, 1), 4, 4.0 / 3, 4, 1},
		"beyond float64":         {vector[int64](0, math.MaxInt64), vector[int64](0, math.MaxInt64-1), 1, 0x1p-63, 1, 1},
		"masks":                  {vector(true, false), vector(true, true), 1, 1, 1, 1},
	} {
		d := differ(t, c.a, c.b)
		assert.Equal(t, conformance.OtherValues, d.Kind, name)
		assert.Equal(t, conformance.Failed, d.Status, name)
		assert.Equal(t, []float64{c.abs, c.rel, c.ulp}, []float64{d.MaxAbs, d.MaxRel, d.MaxULP}, name)
		assert.Equal(t, []int{c.worst}, d.Index, name)
	}
}

func TestOneElementAmongMany(t *testing.T) {
	a := random(1, 3, 200, 101)
	b := a.Clone()
	b.Data[len(b.Data)-2] = math.Nextafter32(b.Data[len(b.Data)-2], 100)
	report := compare(t, tensorfile.Tensors{"w": tensorfile.From(a)}, tensorfile.Tensors{"w": tensorfile.From(b)})
	d := report.Tensors[0]
	assert.Equal(t, []any{1, 1.0, []int{2, 199, 99}}, []any{d.Differing, d.MaxULP, d.Index})
	assert.Equal(t, float64(b.Data[len(b.Data)-2]), d.B.Value)
	assert.Equal(t, d.MaxAbs, report.Cases[0].Divergence.Map.Cells[63][62])
}

func TestNaN(t *testing.T) {
	d := differ(t, vector(nan, 1, 2, nan), vector(nan, 9, nan, 0))
	assert.Equal(t, []any{conformance.Failed, 2, 3, 8.0, []int{2}}, []any{d.Status, d.NaNMismatches, d.Differing, d.MaxAbs, d.Index})
	assert.Equal(t, conformance.Failed, differ(t, vector(1.0), vector(nan)).Status)
}

func TestEqualValuesPass(t *testing.T) {
	for _, b := range []*tensorfile.Tensor{vector[float32](0, 1.5, float32(nan)), vector(math.Copysign(0, -1), 1.5, nan)} {
		d := differ(t, vector(0, 1.5, nan), b)
		assert.Equal(t, []any{conformance.Passed, conformance.EqualValues}, []any{d.Status, d.Kind})
	}
}

func TestTransposed(t *testing.T) {
	for _, shape := range [][]int{{150, 150}, {7, 4}, {3, 5, 5}, {2, 3, 5}, {1, 6}} {
		a := tensorfile.From(random(1, shape...))
		d := differ(t, a, a.Transposed())
		assert.Equal(t, []any{conformance.Failed, conformance.Transposed, 0}, []any{d.Status, d.Kind, d.Differing}, shape)

		d = differ(t, a, a.Transposed().As(tensorfile.BFloat16))
		assert.Equal(t, conformance.Transposed, d.Kind, shape)
		assert.LessOrEqual(t, d.MaxULP, 0.5, shape)

		assert.NotEqual(t, conformance.Transposed, differ(t, a, tensorfile.From(random(2, shape...)).Transposed()).Kind, shape)
	}
	// A symmetric matrix that was only rounded fits its transpose no better than itself.
	symmetric := tensorfile.From(tensor.Of([]float32{1, 0.1, 0.1, 1}, 2, 2))
	assert.Equal(t, conformance.OtherValues, differ(t, symmetric, symmetric.As(tensorfile.Float16)).Kind)

	values := random(1, 7, 4)
	d := differ(t, tensorfile.From(values), tensorfile.From(tensor.Of(values.Data, 4, 7)))
	assert.Equal(t, conformance.OtherShape, d.Kind)
	assert.Contains(t, d.Message, "same values in the same order")
}

func TestNames(t *testing.T) {
	w := vector(1.0)
	report := compare(t, tensorfile.Tensors{"both": w, "left": w}, tensorfile.Tensors{"both": w, "right": w})
	assert.Equal(t, []any{conformance.VerdictFail, 1, 2}, []any{report.Verdict, report.Passed, report.Failed})
	assert.Equal(t, []conformance.Difference{conformance.OnlyInA, conformance.OnlyInB}, []conformance.Difference{report.Tensors[0].Kind, report.Tensors[1].Kind})

	report = compare(t, tensorfile.Tensors{"a.w": w, "b.w": w}, tensorfile.Tensors{"model.module.a.w": w, "model.module.b.w": w})
	assert.Contains(t, report.Notes[0], "--prefix-b model.module ")

	assert.Equal(t, conformance.VerdictPass, compare(t, tensorfile.Tensors{tensorfile.Unnamed: w}, tensorfile.Tensors{"output": w}).Verdict)
	assert.Equal(t, conformance.VerdictError, compare(t, nil, nil).Verdict)
}

func TestAcrossFormats(t *testing.T) {
	for a, b := range map[string]string{"views.pt": "views-legacy.pt", "shards": "shards-bin", "dtypes.pt": "dtypes.pt"} {
		report := compare(t, openSaved(t, a), openSaved(t, b))
		assert.Equal(t, conformance.VerdictPass, report.Verdict, a)
		assert.Empty(t, report.Tensors, a)
	}
	// These two drew their complex numbers separately.
	report := compare(t, openSaved(t, "dtypes.pt"), openSaved(t, "dtypes-legacy.pt"))
	require.Equal(t, 1, report.Failed)
	assert.Equal(t, "complex64", report.Tensors[0].Name)
}

func TestUnreadableTensorsAreNoPass(t *testing.T) {
	exotic := openSaved(t, "exotic.pt")
	report := compare(t, exotic, exotic)
	assert.Equal(t, []any{conformance.VerdictError, 5}, []any{report.Verdict, report.Skipped})
	assert.Equal(t, conformance.Failed, differ(t, exotic["meta"], tensorfile.From(random(1, 2, 3))).Status)
}

func TestCancelling(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	large := tensorfile.Tensors{"w": tensorfile.From(random(1, 100_000))}
	_, err := diff.Tensors(ctx, large, large, func(int64) { cancel() })
	assert.ErrorIs(t, err, context.Canceled)
}

func ExampleTensors() {
	weight := tensorfile.From(tensor.Of([]float32{1, 2, 3, 4, 5, 6}, 2, 3))
	report, err := diff.Tensors(context.Background(), tensorfile.Tensors{"w": weight}, tensorfile.Tensors{"w": weight.Transposed()}, func(int64) {})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.Verdict, report.Tensors[0].Message)
	// Output: fail B is A transposed, with equal values
}
