// Package goblock runs Transformer layers and models that equal PyTorch's to rounding, in float32 or
// float64, on the CPU and without cgo.
//
// [Open] loads a weights file into a [Model] that a [Config] describes, and [Model.Forward] runs it.
// A model is read-only, so any number of goroutines may share one.
//
// To train, trace or choose kernels, run [Model.Apply] on a pass from package op. For a model whose
// layers differ, give [Assemble] a description from package arch. To build another architecture, put layers
// such as [Linear], [Norm], [Attention], [Block] and [Stack] together: each takes its tensors from [Weights], by PyTorch's names.
package goblock
