package diff

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// nearlyTransposed is the share of a difference that may remain once a tensor is turned back.
// It allows for a copy that was also rounded to bfloat16. It only chooses the explanation: the tensor fails either way.
const nearlyTransposed = 0.01

// compare says how two tensors differ. Either may be nil.
func (m *meter) compare(ctx context.Context, name string, a, b *tensorfile.Tensor) (conformance.TensorDiff, error) {
	nan := math.NaN()
	d := conformance.TensorDiff{
		Name: name, Status: conformance.Failed, A: describe(a), B: describe(b), MaxAbs: nan, MaxRel: nan, MaxULP: nan,
	}
	var err error
	switch {
	case b == nil:
		d.Kind = conformance.OnlyInA
	case a == nil:
		d.Kind = conformance.OnlyInB
	case a.Err() != nil || b.Err() != nil:
		compareUnreadable(&d, a, b)
	case a.DType != b.DType && (!a.DType.IsReal() || !b.DType.IsReal()):
		d.Kind, d.Message = conformance.OtherValues, fmt.Sprintf("%s against %s", a.DType, b.DType)
	case a.Shape.Equal(b.Shape):
		err = m.compareValues(ctx, &d, a, b)
	default:
		err = m.compareShapes(ctx, &d, a, b)
	}
	if err != nil {
		return d, fmt.Errorf("tensor %q: %w", name, err)
	}
	return d, nil
}

func describe(t *tensorfile.Tensor) *conformance.DiffSide {
	if t == nil {
		return nil
	}
	return &conformance.DiffSide{DType: string(t.DType), Shape: t.Shape, Value: math.NaN()}
}

func compareUnreadable(d *conformance.TensorDiff, a, b *tensorfile.Tensor) {
	emptyA, emptyB := errors.Is(a.Err(), tensorfile.ErrNoValues), errors.Is(b.Err(), tensorfile.ErrNoValues)
	d.Message = cmp.Or((&side{label: "A"}).blame(a.Err()), (&side{label: "B"}).blame(b.Err())).Error()
	switch {
	case emptyA != emptyB:
		d.Kind = conformance.OtherValues
	case emptyA && !a.Shape.Equal(b.Shape):
		d.Kind = conformance.OtherShape
	default:
		d.Status, d.Kind = conformance.Skipped, conformance.NotComparable
	}
}

func (m *meter) compareValues(ctx context.Context, d *conformance.TensorDiff, a, b *tensorfile.Tensor) error {
	g, err := m.measure(ctx, a, b)
	if err != nil {
		return err
	}
	if g.otherBits && !a.DType.IsReal() {
		d.Kind, d.Message = conformance.OtherValues, fmt.Sprintf("the bits differ; %s values are not measured", a.DType)
		return nil
	}
	record(d, g)
	switch {
	case !g.otherBits:
		d.Status, d.Kind = conformance.Passed, conformance.Identical
	case g.differing == 0 && a.DType != b.DType:
		d.Status, d.Kind, d.Message = conformance.Passed, conformance.EqualValues, fmt.Sprintf("%s against %s", a.DType, b.DType)
	case g.differing == 0:
		d.Status, d.Kind, d.Message = conformance.Passed, conformance.EqualValues, "a zero or a NaN has other bits"
	default:
		d.Kind = conformance.OtherValues
		// Transposing leaves the diagonal alone, which rules out most square tensors without a second reading.
		if isSquare(a) && g.onDiagonal <= nearlyTransposed*g.abs {
			return m.tryTransposed(ctx, d, a, b, g.abs)
		}
	}
	return nil
}

func (m *meter) compareShapes(ctx context.Context, d *conformance.TensorDiff, a, b *tensorfile.Tensor) error {
	d.Kind, d.Message = conformance.OtherShape, fmt.Sprintf("shape %v against %v", a.Shape, b.Shape)
	if a.Shape.Len() != b.Shape.Len() || !a.DType.IsReal() {
		return nil
	}
	if a.Shape.Equal(b.Transposed().Shape) {
		if err := m.tryTransposed(ctx, d, a, b, math.Inf(1)); err != nil || d.Kind == conformance.Transposed {
			return err
		}
	}
	g, err := m.measure(ctx, a, b)
	if g.differing == 0 {
		d.Message += ", with the same values in the same order"
	}
	return err
}

// tryTransposed records that b is a transposed, if turning it back removes nearly all of the difference that there was.
func (m *meter) tryTransposed(ctx context.Context, d *conformance.TensorDiff, a, b *tensorfile.Tensor, before float64) error {
	g, err := m.measure(ctx, a, b.Transposed())
	switch {
	case err != nil:
		return err
	case g.differing == 0:
		d.Message = "B is A transposed, with equal values"
	case g.nans == 0 && g.abs <= nearlyTransposed*min(before, g.largest):
		d.Message = "B is A transposed; the figures are for what differs beyond that"
	default:
		return nil
	}
	d.Kind = conformance.Transposed
	record(d, g)
	return nil
}

func record(d *conformance.TensorDiff, g gap) {
	d.Differing, d.NaNMismatches = g.differing, g.nans
	d.MaxAbs, d.MaxRel, d.MaxULP = g.abs, g.rel, g.ulps
	d.Index, d.A.Value, d.B.Value = nil, math.NaN(), math.NaN()
	if g.differing > 0 {
		d.Index, d.A.Value, d.B.Value = d.A.Shape.Index(g.offset), g.a, g.b
	}
}

func isSquare(t *tensorfile.Tensor) bool {
	axes := len(t.Shape)
	return axes >= 2 && t.Shape[axes-1] == t.Shape[axes-2] && t.Shape[axes-1] > 1
}
