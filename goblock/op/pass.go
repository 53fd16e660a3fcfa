// Package op holds the few coarse operations that Transformer layers are made of, each beside its
// backward, and the Pass that runs them.
//
// Operations trust the layers that call them: operands that do not fit each other are a bug in the
// program, and panic. goblock's models check users' data first, and return errors.
package op

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Options choose how a Pass computes. The zero value is the fastest.
type Options struct {
	Kernels string // one of Kernels()
	Threads int    // an upper limit; GOMAXPROCS always is one
}

// Kernels names the kernel sets that this processor can run, fastest first.
func Kernels() []string {
	var names []string
	for _, set := range kernel.Sets[float32]() {
		names = append(names, set.Name)
	}
	return names
}

// Pass owns the memory, kernels and workers of a computation, and says in which mode it runs.
// It belongs to one goroutine and needs no closing. Once it has seen a shape, running that shape
// again allocates nothing, unless it trains, records or traces.
type Pass[T tensor.Float] struct {
	// Training switches dropout on, as PyTorch's train() does.
	Training bool
	// Keep, if not nil, holds a keep-mask for each dropout site, to replay instead of drawing one.
	Keep map[string]tensor.Tensor[bool]
	// Record makes operations keep what Backward needs.
	Record bool
	// Trace, if not nil, picks the stages to copy to Stages. It never changes a result.
	Trace func(stage string) bool

	engine *kernel.Engine[T]
	random *rand.Rand
	err    error

	values []*Value[T] // the arena: the first used are in use
	used   int

	stages    []Stage[T]
	tape      []step[T]
	gradients map[*Param[T]]*gradient[T]
	rotations []*rotation[T]
	routes    routes
	split     split[T]
}

// NewPass returns a pass in eval mode. Its only error is a kernel set that cannot run here.
func NewPass[T tensor.Float](options Options) (*Pass[T], error) {
	sets, index := kernel.Sets[T](), 0
	if options.Kernels != "" {
		index = slices.IndexFunc(sets, func(set *kernel.Set[T]) bool { return set.Name == options.Kernels })
	}
	if index < 0 {
		return nil, fmt.Errorf("no kernel set %q on this processor: it has %v", options.Kernels, Kernels())
	}
	p := &Pass[T]{engine: kernel.NewEngine(sets[index], options.Threads), gradients: map[*Param[T]]*gradient[T]{}}
	p.Seed(rand.Uint64())
	return p, nil
}

// Seed makes dropout repeatable.
func (p *Pass[T]) Seed(seed uint64) { p.random = rand.New(rand.NewPCG(seed, 0)) }

// Reset starts a new computation. The values, stages and gradients of the last one are gone.
func (p *Pass[T]) Reset() {
	p.engine.Refresh()
	p.used, p.err, p.stages = 0, nil, nil
	clear(p.tape)
	p.tape = p.tape[:0]
	for _, g := range p.gradients {
		g.reached = false
	}
}

// Err returns the first problem that the computation met in data that no layer could check
// beforehand: a keep-mask that is missing or misshapen.
func (p *Pass[T]) Err() error { return p.err }

// Threads returns how many threads may share an operation.
func (p *Pass[T]) Threads() int { return p.engine.Threads() }

// Peak measures the floating-point operations a second that the pass's threads reach on fused
// multiply-adds alone, which no matrix product can exceed. It is 0 unless the kernels are x86's.
func (p *Pass[T]) Peak() float64 { return p.engine.Peak() }

// Stage is a copy of an intermediate result, under its PyTorch path.
type Stage[T tensor.Float] struct {
	Name string
	tensor.Tensor[T]
}

// Stages returns the stages that Trace picked since Reset, in the order computed.
func (p *Pass[T]) Stages() []Stage[T] { return p.stages }

// Stage gives x a name for Trace, and returns x.
func (p *Pass[T]) Stage(name string, x *Value[T]) *Value[T] {
	if p.traces(name) {
		p.stages = append(p.stages, Stage[T]{name, x.Tensor()})
	}
	return x
}

// infers reports whether only the result matters, so that the work may be done in any parts.
func (p *Pass[T]) infers() bool { return !p.Record && !p.Training && p.Trace == nil }

func (p *Pass[T]) traces(stage string) bool { return p.Trace != nil && p.Trace(stage) }

func require(holds bool, problem string) {
	if !holds {
		panic("op: " + problem)
	}
}

// Layout says how the rows of a value are ordered: (batch, length) or (length, batch).
type Layout struct {
	Batch, Length int
	BatchFirst    bool
}

// Rows returns the number of tokens.
func (l Layout) Rows() int { return l.Batch * l.Length }

// row returns where a token lies.
func (l Layout) row(example, position int) int {
	if l.BatchFirst {
		return example*l.Length + position
	}
	return position*l.Batch + example
}

// position returns the place in its sequence of the token in a row.
func (l Layout) position(row int) int {
	if l.BatchFirst {
		return row % l.Length
	}
	return row / l.Batch
}

// Value is a row of Width numbers for each token. It belongs to the pass that made it, and is valid
// until that is reset.
type Value[T tensor.Float] struct {
	Layout
	Width int
	Data  []T

	name   string // of an input
	grad   []T    // never written once set, as several values may share it
	memory []T
	slot   int
}

// Dims returns x's shape.
func (x *Value[T]) Dims() [3]int {
	if x.BatchFirst {
		return [3]int{x.Batch, x.Length, x.Width}
	}
	return [3]int{x.Length, x.Batch, x.Width}
}

// Tensor returns a copy of x that outlives the pass.
func (x *Value[T]) Tensor() tensor.Tensor[T] { return x.shaped(x.Data) }

func (x *Value[T]) shaped(data []T) tensor.Tensor[T] {
	dims := x.Dims()
	return tensor.Of(slices.Clone(data), dims[:]...)
}

func (x *Value[T]) row(data []T, row int) []T { return data[row*x.Width:][:x.Width] }

// Input wraps data, which must stay unchanged until the pass is reset. The name is for InputGradient.
func (p *Pass[T]) Input(name string, layout Layout, data []T) *Value[T] {
	require(layout.Batch > 0 && layout.Length > 0 && len(data) > 0 && len(data)%layout.Rows() == 0,
		"the input's data does not fit its layout")
	x := p.value(layout, 0)
	x.name, x.Width, x.Data = name, len(data)/layout.Rows(), data
	return x
}

// value takes the arena's next slot. Its data is whatever was there.
func (p *Pass[T]) value(layout Layout, width int) *Value[T] {
	if p.used == len(p.values) {
		p.values = append(p.values, new(Value[T]))
	}
	x := p.values[p.used]
	data := kernel.Grow(&x.memory, layout.Rows()*width)
	*x = Value[T]{Layout: layout, Width: width, Data: data, memory: x.memory, slot: p.used}
	p.used++
	return x
}

func (p *Pass[T]) like(x *Value[T]) *Value[T] { return p.value(x.Layout, x.Width) }

func (p *Pass[T]) scratch(n int) []T { return p.value(Layout{Batch: 1, Length: 1}, n).Data }

// Mark is a point in a computation, for Release.
type Mark int

// Mark returns the present point.
func (p *Pass[T]) Mark() Mark { return Mark(p.used) }

// Release frees every value made since mark but result, which it returns. So a deep model needs the
// memory of one layer, and finds it in cache. A pass that records frees nothing.
func (p *Pass[T]) Release(mark Mark, result *Value[T]) *Value[T] {
	if p.Record {
		return result
	}
	p.used = int(mark)
	if result.slot >= p.used {
		p.values[result.slot], p.values[p.used] = p.values[p.used], result
		result.slot = p.used
		p.used++
	}
	return result
}
