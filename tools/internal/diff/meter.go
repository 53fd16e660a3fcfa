package diff

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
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

const chunkElements = 16 << 10

// gap measures how far apart two tensors with equally many elements are.
type gap struct {
	otherBits           bool
	differing, nans     int
	abs, rel, ulps      float64
	offset              int     // of the worst element
	a, b                float64 // its values
	largest, onDiagonal float64 // the largest value that differs, and the largest gap where row equals column
}

// side streams one tensor, a chunk at a time.
type side struct {
	label  string
	dtype  tensorfile.DType
	data   io.Reader
	raw    []byte
	values []float64
}

// meter holds the buffers that one goroutine measures with.
type meter struct {
	a, b     side
	progress func(bytes int64)
}

func newMeter(progress func(int64)) *meter {
	const widest = 16 // complex128
	return &meter{
		a:        side{label: "A", raw: make([]byte, widest*chunkElements), values: make([]float64, chunkElements)},
		b:        side{label: "B", raw: make([]byte, widest*chunkElements), values: make([]float64, chunkElements)},
		progress: progress,
	}
}

func (s *side) open(t *tensorfile.Tensor) (err error) {
	s.dtype = t.DType
	s.data, err = t.Reader()
	return s.blame(err)
}

func (s *side) read(elements int) error {
	s.raw, s.values = s.raw[:elements*s.dtype.Bits()/8], s.values[:elements]
	_, err := io.ReadFull(s.data, s.raw)
	return s.blame(err)
}

func (s *side) blame(err error) error {
	if err != nil {
		return fmt.Errorf("in %s, %w", s.label, err)
	}
	return nil
}

// measure compares two tensors in row-major order. If their dtypes are not real numbers, they must be equal,
// and it tells only whether the bits are.
func (m *meter) measure(ctx context.Context, a, b *tensorfile.Tensor) (g gap, err error) {
	if err := cmp.Or(m.a.open(a), m.b.open(b)); err != nil {
		return g, err
	}
	g.otherBits = a.DType != b.DType
	grid := coarserGrid(a.DType, b.DType)
	for start, total := 0, a.Shape.Len(); start < total; start += chunkElements {
		count := min(total-start, chunkElements)
		if err := cmp.Or(ctx.Err(), m.a.read(count), m.b.read(count)); err != nil {
			return g, err
		}
		m.progress(int64(len(m.a.raw)))
		if a.DType == b.DType && bytes.Equal(m.a.raw, m.b.raw) {
			continue
		}
		if g.otherBits = true; !a.DType.IsReal() {
			continue
		}
		if err := cmp.Or(tensorfile.Decode(m.a.values, m.a.raw, a.DType), tensorfile.Decode(m.b.values, m.b.raw, b.DType)); err != nil {
			return g, err
		}
		g.add(start, &m.a, &m.b, grid)
		if isSquare(a) {
			g.addDiagonal(start, m.a.values, m.b.values, a.Shape[len(a.Shape)-1])
		}
	}
	return g, nil
}

func (g *gap) add(start int, a, b *side, grid grid) {
	wide := a.isWideInteger() || b.isWideInteger()
	others := b.values[:len(a.values)]
	for i, x := range a.values {
		y := others[i]
		d := x - y
		if wide {
			d += a.roundedAway(i) - b.roundedAway(i)
		}
		d = math.Abs(d)
		if !(d > 0) {
			if math.IsNaN(x) != math.IsNaN(y) {
				if g.nans == 0 {
					g.offset, g.a, g.b = start+i, x, y
				}
				g.nans++
				g.differing++
			}
			continue
		}
		g.differing++
		if d > g.abs {
			if g.abs = d; g.nans == 0 {
				g.offset, g.a, g.b = start+i, x, y
			}
		}
		size := math.Float64frombits(max(math.Float64bits(x)&^signBit, math.Float64bits(y)&^signBit))
		if size > math.MaxFloat64 {
			g.rel, g.ulps = size, size
			continue
		}
		if size > g.largest {
			g.largest = size
		}
		if d > g.rel*size {
			g.rel = d / size
		}
		// Counting steps is slow, and needless if even the smallest possible steps would not set a record.
		if d > g.ulps*grid.epsilon*(size-d) {
			g.ulps = max(g.ulps, grid.steps(x, y, d))
		}
	}
}

func (g *gap) addDiagonal(start int, a, b []float64, side int) {
	for row := start / side; row*side < start+len(a); row++ {
		if i := row*side + row%side - start; 0 <= i && i < len(a) && math.Abs(a[i]-b[i]) > g.onDiagonal {
			g.onDiagonal = math.Abs(a[i] - b[i])
		}
	}
}

func (s *side) isWideInteger() bool {
	return s.dtype == tensorfile.Int64 || s.dtype == tensorfile.Uint64
}

// roundedAway returns what a 64-bit integer lost on becoming a float64.
func (s *side) roundedAway(i int) float64 {
	if math.Abs(s.values[i]) < 1<<53 || !s.isWideInteger() {
		return 0
	}
	const lowBits = 1<<11 - 1 // the rest fits in a float64
	word := binary.LittleEndian.Uint64(s.raw[8*i:])
	high := float64(word &^ lowBits)
	if s.dtype == tensorfile.Int64 {
		high = float64(int64(word &^ lowBits))
	}
	return high - s.values[i] + float64(word&lowBits)
}

const signBit = 1 << 63

// grid is the set of values that a dtype can hold. The zero grid is the integers.
type grid struct {
	smallestNormal float64
	step           float64 // one float64 step, as a share of one of this grid's
	epsilon        float64 // the smallest that a step gets, as a share of the value
}

func coarserGrid(a, b tensorfile.DType) grid {
	bits, tiniest := a.Precision()
	if otherBits, otherTiniest := b.Precision(); bits == 0 || 0 < otherBits && otherBits < bits {
		bits, tiniest = otherBits, otherTiniest
	}
	if bits == 0 {
		return grid{}
	}
	return grid{math.Ldexp(1, tiniest+bits-1), math.Ldexp(1, bits-53), math.Ldexp(1, -bits)}
}

// steps counts the grid's steps between two finite values that are d apart.
func (g grid) steps(x, y, d float64) float64 {
	if g.step == 0 {
		return d
	}
	p, q := g.position(x), g.position(y)
	if math.Signbit(x) != math.Signbit(y) {
		return (float64(p) + float64(q)) * g.step
	}
	return float64(max(p-q, q-p)) * g.step
}

// position counts float64 steps from zero, which below the grid's smallest normal value are all of one size.
func (g grid) position(x float64) int64 {
	if x = math.Abs(x); x < g.smallestNormal {
		return int64(x / g.smallestNormal * (1 << 52))
	}
	return int64(math.Float64bits(x) - math.Float64bits(g.smallestNormal) + 1<<52)
}
