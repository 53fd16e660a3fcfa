package kernel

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
