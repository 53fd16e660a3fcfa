package bench

import (
	"cmp"
	"fmt"
	"math"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Mismatch is the error of a benchmark that was not timed, because two engines computed different things.
type Mismatch struct {
	Shape           Shape
	Engine, Against string
	Problem         string
}

func (m *Mismatch) Error() string {
	return fmt.Sprintf("at the shape %v, %s differs from %s: %s", m.Shape, m.Engine, m.Against, m.Problem)
}

// referenceFlops is what the portable kernels get through in a few seconds.
const referenceFlops = 25e9

// affordable returns the job, cut down if need be to what the portable kernels can check quickly.
func (j Job) affordable() Job {
	for j.flops() > referenceFlops {
		switch {
		case j.Batch > 1:
			j.Batch /= 2
		case j.Config.Generate > j.Seq:
			j.Config.Generate /= 2
		case j.Seq > 1:
			j.Seq /= 2
		default:
			return j
		}
	}
	return j
}

// verify compares w's last answer with that of the portable kernels in float64, which share no assembly
// with those timed. It returns the job that was compared: a smaller one if w's own would take too long.
func (w *workload[T]) verify(options op.Options) (Job, error) {
	job, tried := w.affordable(), w
	if job.flops() != w.flops() {
		if err := w.compare(w.answer(), w.answer(), Goblock, "any finite result"); err != nil {
			return job, err
		}
		var err error
		if tried, err = newWorkload(job, w.model, options); err != nil {
			return job, err
		}
		if err := tried.call(); err != nil {
			return job, err
		}
	}
	model, err := randomModel[float64](job.Config)
	if err != nil {
		return job, err
	}
	reference, err := newWorkload(job, model, op.Options{Kernels: "portable"})
	if err != nil {
		return job, err
	}
	if err := reference.call(); err != nil {
		return job, err
	}
	return job, job.compare(tried.answer(), reference.answer(), Goblock, "its portable float64 kernels")
}

// compare returns a *Mismatch unless got holds every tensor of want, to rounding.
func (j Job) compare(got, want tensorfile.Tensors, engine, against string) error {
	for _, name := range want.Names() {
		if got[name] == nil || !got[name].Shape.Equal(want[name].Shape) {
			return &Mismatch{j.shape(), engine, against, fmt.Sprintf("it has no %s of shape %v", name, want[name].Shape)}
		}
		a, errGot := j.comparable(name, got[name])
		b, errWant := j.comparable(name, want[name])
		if err := cmp.Or(errGot, errWant); err != nil {
			return err
		}
		if gap, limit := j.gap(name, a, b); !(gap <= limit) {
			return &Mismatch{j.shape(), engine, against, fmt.Sprintf("%s is off by %.2g of its size, and rounding explains %.2g", name, gap, limit)}
		}
	}
	return nil
}

// comparable reads a tensor, without the outputs at padded positions: nn.TransformerEncoder may skip them.
func (j Job) comparable(name string, t *tensorfile.Tensor) ([]float64, error) {
	values, err := tensorfile.Values[float64](t)
	if err != nil || name != suite.Output || !j.Padded {
		return values.Data, err
	}
	rows := values.Shape[:2]
	for row := range rows.Len() {
		index := rows.Index(row)
		if !j.Config.BatchFirst {
			index[0], index[1] = index[1], index[0]
		}
		if index[1] >= j.length(index[0]) {
			clear(values.Data[row*values.Shape[2]:][:values.Shape[2]])
		}
	}
	return values.Data, nil
}

// gap returns how far got is from want, relative to want's size, and the most that rounding explains.
// This only guards against timing the wrong computation. Accuracy is the conformance suite's business.
func (j Job) gap(name string, got, want []float64) (gap, limit float64) {
	var worst, largest, gapSquares, squares float64
	for i, value := range want {
		difference := math.Abs(got[i] - value)
		worst, largest = max(worst, difference), max(largest, math.Abs(value))
		gapSquares, squares = gapSquares+difference*difference, squares+value*value
	}
	// Among millions of values, float32 rounding puts a few on the other side of ReLU's kink or a router's choice.
	jumps := j.Config.NumExperts > 0 || j.Config.Activation == "relu" && name != suite.Output
	switch {
	case worst == 0:
		return 0, 0
	case j.Config.Generate > 0:
		return worst / largest, 0
	case j.Config.DType == suite.Float64:
		return worst / largest, 1024 * 0x1p-53
	case jumps:
		return math.Sqrt(gapSquares / squares), 0.01
	}
	return worst / largest, 1024 * 0x1p-24
}
