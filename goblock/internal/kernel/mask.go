package kernel

import (
	"math"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Mask holds scores to hide or numbers to add to them. At most one is set.
type Mask[T tensor.Float] struct {
	Hide []bool
	Add  []T
}

// Len returns the number of values.
func (m Mask[T]) Len() int { return len(m.Hide) + len(m.Add) }

// addend returns what the mask adds to one score.
func (m Mask[T]) addend(index int) T {
	switch {
	case m.Add != nil:
		return m.Add[index]
	case m.Hide[index]:
		return T(math.Inf(-1))
	}
	return 0
}

func hidden[T tensor.Float](addend T) bool { return float64(addend) < -math.MaxFloat64 }

// keyRange is the keys from first up to end.
type keyRange struct{ first, end int }

func (r keyRange) and(other keyRange) keyRange {
	return keyRange{max(r.first, other.first), min(r.end, other.end)}
}

// visible returns the range of keys left when those hidden at either end of a row are cut off.
func (m Mask[T]) visible(row, keys int) keyRange {
	r := keyRange{0, keys}
	for r.first < r.end && hidden(m.addend(row*keys+r.end-1)) {
		r.end--
	}
	for r.first < r.end && hidden(m.addend(row*keys+r.first)) {
		r.first++
	}
	return r
}

// maskJob lays an attention's masks out as its scores are, once for all the heads that share them,
// and finds the keys that no query of a block can see. A task is one block of queries of one plane.
type maskJob[T tensor.Float] struct {
	*attentionJob[T]
	planes   int
	addends  []T // (planes, query blocks, keys, a panel of queries)
	ranges   []keyRange
	unpadded []keyRange // for each example
	triangle Matrix[T]  // row r hides the first r queries
}

func (j *maskJob[T]) prepare(a *attentionJob[T]) {
	width := panelWidth[T]()
	j.attentionJob, j.planes = a, a.Mask.Len()/(a.Queries*a.Keys)
	if j.planes > 0 {
		tasks := j.planes * a.blocks
		Grow(&j.addends, tasks*a.Keys*width)
		j.ranges = append(j.ranges[:0], make([]keyRange, tasks)...)
		a.team.run(j, tasks, 4*a.Mask.Len())
	}
	j.unpadded = j.unpadded[:0]
	for batch := range a.Padding.Len() / a.Keys {
		j.unpadded = append(j.unpadded, a.Padding.visible(batch, a.Keys))
	}
	if a.Causal && j.triangle.Data == nil {
		j.triangle = Rows(Alloc[T](width*width), width)
		for row := range width {
			fill(j.triangle.row(row, row), T(math.Inf(-1)))
		}
	}
}

func (j *maskJob[T]) Do(task, worker int) {
	width := panelWidth[T]()
	query := task % j.blocks * width
	firstRow, queries := task/j.blocks*j.Queries+query, min(width, j.Queries-query)
	union := keyRange{first: j.Keys}
	for row := firstRow; row < firstRow+queries; row++ {
		if r := j.Mask.visible(row, j.Keys); r.first < r.end {
			union = keyRange{min(union.first, r.first), max(union.end, r.end)}
		}
	}
	j.ranges[task] = union
	for key := union.first; key < union.end; key += keyBlock {
		keys, rows := min(keyBlock, union.end-key), Rows(j.scratch[worker], keyBlock)
		for i := range queries {
			row, at := rows.row(i, keys), (firstRow+i)*j.Keys+key
			for k := range row {
				row[k] = j.Mask.addend(at + k)
			}
		}
		j.transpose(queries, keys, j.panel(task).At(key, 0), rows)
	}
}

func (j *maskJob[T]) panel(index int) Matrix[T] {
	return Rows(j.addends[index*j.Keys*panelWidth[T]():], panelWidth[T]())
}
