package op

import (
	"math"
	"math/bits"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Distances is what self-attention does by how far a key is from a query. The zero value does nothing.
type Distances[T tensor.Float] struct {
	// Window, if not 0, hides the keys that are this many positions away, or more. Their tiles are skipped.
	Window int
	// ALiBi lowers each score by its head's slope times the distance.
	ALiBi bool
	// Table, if not nil, is T5's relative bias, shaped (buckets, heads). Its buckets reach out to Reach, and are
	// all for the past if PastOnly is set.
	Table    *Param[T]
	Reach    int
	PastOnly bool
}

// byDistance returns the kernel's addends, or nil. Entry i of a head is for a key i - queries + 1 positions back.
func (p *Pass[T]) byDistance(d *Distances[T], heads, queries, keys int) []T {
	if !d.ALiBi && d.Table == nil {
		return nil
	}
	span := queries + keys - 1
	addends, row := p.scratch(heads*span), p.scratch(heads)
	clear(addends)
	for head := 0; d.ALiBi && head < heads; head++ {
		slope := alibiSlope(head, heads)
		for i := range span {
			addends[head*span+i] = T(-slope * math.Abs(float64(i-queries+1)))
		}
	}
	for i := 0; d.Table != nil && i < span; i++ {
		require(d.Table.shape[1] == heads, "the relative bias does not fit the heads")
		d.Table.matrix().Row(row, d.bucket(i-queries+1), 1)
		for head, value := range row {
			addends[head*span+i] += value
		}
	}
	return addends
}

// accumulateTable adds the gradients of each example's addends to that of the table, if there is one.
func (p *Pass[T]) accumulateTable(d *Distances[T], gradients []T, heads, queries, keys int) {
	if d.Table == nil {
		return
	}
	span, row, dTable := queries+keys-1, p.scratch(heads), d.Table.packed(p.runningGradient(d.Table))
	for i := range span {
		clear(row)
		for slice := range len(gradients) / span {
			row[slice%heads] += gradients[slice*span+i]
		}
		dTable.AddToRow(d.bucket(i-queries+1), row, 1)
	}
}

// alibiSlope is geometric for a power of two of heads. Further heads take every other slope of the next power.
func alibiSlope(head, heads int) float64 {
	power := 1 << (bits.Len(uint(heads)) - 1)
	if head < power {
		return math.Exp2(-8 * float64(head+1) / float64(power))
	}
	return math.Exp2(-4 * float64(2*(head-power)+1) / float64(power))
}

// bucket returns the row of the table for a key that many positions back. Half of a direction's buckets hold one
// distance each, and the others grow geometrically.
func (d *Distances[T]) bucket(back int) int {
	buckets, first := d.Table.shape[0], 0
	if !d.PastOnly {
		if buckets /= 2; back < 0 {
			first, back = buckets, -back
		}
	}
	exact := buckets / 2
	if back < exact {
		return first + max(back, 0)
	}
	// The small addend puts a distance that lies exactly on a boundary, such as 16, into the upper bucket.
	steps := math.Log(float64(back)/float64(exact))/math.Log(float64(d.Reach)/float64(exact))*float64(buckets-exact) + 1e-9
	return first + min(exact+int(steps), buckets-1)
}
