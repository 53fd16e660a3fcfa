package kernel

import (
	"runtime"
	"time"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Engine runs whole operations with one Set on a team of threads. It belongs to one goroutine.
// Jobs live in it, not in closures, so that running one allocates nothing.
type Engine[T tensor.Float] struct {
	*Set[T]
	threads int // as asked for; 0 follows GOMAXPROCS
	team    *team
	scratch [][]T // one for each worker

	elementwise mapJob[T]
	product     productJob[T]
	norms       normJob[T]
	masks       maskJob[T]
	attention   attentionJob[T]
	copies      copyJob[T]
}

// NewEngine returns an engine of at most threads threads; 0 sets no limit but GOMAXPROCS.
func NewEngine[T tensor.Float](set *Set[T], threads int) *Engine[T] {
	e := &Engine[T]{Set: set, threads: threads}
	e.Refresh()
	return e
}

// Refresh follows a change of GOMAXPROCS.
func (e *Engine[T]) Refresh() {
	cores := runtime.GOMAXPROCS(0)
	threads := cores
	if e.threads > 0 {
		threads = min(e.threads, cores)
	}
	if threads != e.Threads() {
		e.team, e.scratch = newTeam(threads), make([][]T, threads)
	}
	e.team.cores.Store(int32(cores))
}

// Threads returns the number of threads that may share a job.
func (e *Engine[T]) Threads() int { return len(e.scratch) }

// reserve gives every worker n elements of scratch memory.
func (e *Engine[T]) reserve(n int) {
	for worker := range e.scratch {
		if len(e.scratch[worker]) < n {
			e.scratch[worker] = Alloc[T](n)
		}
	}
}

// taskElements is about how much of an elementwise job makes one task.
const taskElements = 16 << 10

// split divides count things into equal parts of at most limit, as many for each thread.
// It returns the size of a part and the number of parts.
func (e *Engine[T]) split(count, limit int) (size, parts int) {
	size = ceilDiv(count, roundUp(ceilDiv(count, max(limit, 1)), e.Threads()))
	return size, ceilDiv(count, size)
}

type mapJob[T tensor.Float] struct {
	f                    Map[T]
	rows, cols, taskRows int
	dst, a, b            Matrix[T]
}

// Apply sets rows × cols elements of dst to f(a, b), with s = 1.
func (e *Engine[T]) Apply(f Map[T], rows, cols int, dst, a, b Matrix[T]) {
	taskRows, tasks := e.split(rows, taskElements/cols)
	e.elementwise = mapJob[T]{f, rows, cols, taskRows, dst, a, b}
	e.team.run(&e.elementwise, tasks, 12*rows*cols/lineWidth[T]())
}

func (j *mapJob[T]) Do(task, _ int) {
	row := task * j.taskRows
	j.f(min(j.taskRows, j.rows-row), j.cols, j.dst.At(row, 0), j.a.At(row, 0), j.b.At(row, 0), Matrix[T]{}, 1)
}

// Run runs a job of about that many multiply-adds on all threads.
func (e *Engine[T]) Run(j Job, tasks, multiplyAdds int) {
	e.team.run(j, tasks, multiplyAdds/lineWidth[T]())
}

// funcJob is a job for code that may allocate.
type funcJob func(task, worker int)

func (f funcJob) Do(task, worker int) { f(task, worker) }

// Each runs independent tasks, of about elements elements each, on all threads.
func (e *Engine[T]) Each(tasks, elements int, task func(int)) {
	e.team.run(funcJob(func(i, _ int) { task(i) }), tasks, tasks*elements)
}

// Peak measures the operations a second that all threads reach on multiply-adds alone.
// It is 0 for a set that cannot tell.
func (e *Engine[T]) Peak() float64 {
	if e.peak == nil {
		return 0
	}
	const turns, tasksPerThread, trials = 100_000, 32, 12
	flops, tasks, best := e.peak(turns), tasksPerThread*e.Threads(), 0.0
	for range trials {
		start := time.Now()
		e.Each(tasks, turns, func(int) { e.peak(turns) })
		best = max(best, float64(tasks)*float64(flops)/time.Since(start).Seconds())
	}
	return best
}

// AdamFactors are the numbers of one optimiser step. portableAdam shows how they are used.
type AdamFactors struct {
	Coupled, Kept, Beta1, Beta2, Unbias, Eps, Rate float64
}

// Adam updates weight, and the running mean and square of grad.
func (e *Engine[T]) Adam(weight, grad, mean, square []T, f AdamFactors) {
	size, tasks := e.split(len(weight), taskElements)
	size = roundUp(size, lineWidth[T]())
	tasks = min(tasks, ceilDiv(len(weight), size))
	e.Each(tasks, 2*size, func(task int) {
		at := task * size
		e.adam(1, min(size, len(weight)-at), Repeated(weight[at:]), Repeated(grad[at:]), Repeated(mean[at:]), Repeated(square[at:]),
			T(f.Coupled), T(f.Kept), T(1-f.Beta1), T(f.Beta2), T(1-f.Beta2), T(f.Unbias), T(f.Eps), T(f.Rate))
	})
}
