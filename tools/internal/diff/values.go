package diff

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
