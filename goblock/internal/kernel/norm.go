package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

// Norm describes a LayerNorm, or an RMSNorm if KeepMean is set. Bias may be nil.
type Norm[T tensor.Float] struct {
	Gain, Bias []T
	Eps        T
	KeepMean   bool
}

// factors returns the kernels' last parameters.
func (n Norm[T]) factors() (eps, centre, share T) {
	if !n.KeepMean {
		centre = 1
	}
	return n.Eps, centre, 1 / T(len(n.Gain))
}

type normJob[T tensor.Float] struct {
	set *Set[T]
	Norm[T]
	rows, taskRows  int
	dst, x          Matrix[T]
	zeros, partials []T
}

// Normalise sets each row of dst to the normalised row of x.
func (e *Engine[T]) Normalise(dst, x []T, n Norm[T]) {
	j, cols := &e.norms, len(n.Gain)
	if n.Bias == nil {
		n.Bias = Grow(&j.zeros, cols)
	}
	j.set, j.Norm, j.rows, j.dst, j.x = e.Set, n, len(x)/cols, Rows(dst, cols), Rows(x, cols)
	var tasks int
	j.taskRows, tasks = e.split(j.rows, taskElements/cols)
	e.team.run(j, tasks, j.rows*(60+12*cols/lineWidth[T]()))
}

func (j *normJob[T]) Do(task, _ int) {
	row := task * j.taskRows
	eps, centre, share := j.factors()
	j.set.norm(min(j.taskRows, j.rows-row), len(j.Gain), j.dst.At(row, 0), j.x.At(row, 0),
		Repeated(j.Gain), Repeated(j.Bias), eps, centre, share)
}

// NormaliseBackward sets dx, and adds to dGain and to dBias, which may be nil.
func (e *Engine[T]) NormaliseBackward(dx, dGain, dBias, dy, x []T, n Norm[T]) {
	const taskRows = 32 // fixed, as it decides the order of the sums
	cols := len(n.Gain)
	rows := len(x) / cols
	tasks := ceilDiv(rows, taskRows)
	partials := Grow(&e.norms.partials, 2*tasks*cols)
	gains, biases := Rows(partials[:tasks*cols], cols), Rows(partials[tasks*cols:], cols)
	eps, centre, share := n.factors()
	e.Each(tasks, min(rows, taskRows)*(100+2*cols), func(task int) {
		clear(gains.row(task, cols))
		clear(biases.row(task, cols))
		at := task * taskRows * cols
		e.normBackward(min(taskRows, rows-task*taskRows), cols, Rows(dx[at:], cols), Rows(x[at:], cols), Rows(dy[at:], cols),
			Repeated(n.Gain), gains.At(task, 0), biases.At(task, 0), eps, centre, share)
	})
	e.ColumnSums(tasks, dGain, gains.Data)
	if dBias != nil {
		e.ColumnSums(tasks, dBias, biases.Data)
	}
}
