package conformancetest

import (
	"context"
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Func is a block as a conformance.Implementation, for a caller that wants the Report and has no test to fail.
type Func[T tensor.Float] func(*Case[T]) []T

// stop is the panic with which a Case's methods end a call early.
type stop conformance.Answer

// Run implements conformance.Implementation. It calls the block for each case in turn.
func (f Func[T]) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	answers := make([]conformance.Answer, len(cases))
	for i, c := range cases {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		answers[i] = f.answer(c)
	}
	return answers, nil
}

func (f Func[T]) answer(given *suite.Case) (answer conformance.Answer) {
	if _, single := any(T(0)).(float32); single && given.Config.DType == suite.Float64 {
		return conformance.Answer{Skip: "the block is float32"}
	}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case stop:
			answer = conformance.Answer(cause)
		default:
			answer = conformance.Answer{Err: fmt.Errorf("panic: %v%s", cause, blockStack())}
		}
	}()
	c := newCase[T](given)
	output := f(c)
	c.answers[suite.Output] = widen(output, c.outputShape(len(output)))
	return conformance.Answer{Tensors: c.answers, DType: given.Config.DType, Unread: c.unread()}
}

// blockStack lists the block's own frames of a panic that is being recovered.
func blockStack() string {
	counters := make([]uintptr, 16)
	frames := runtime.CallersFrames(counters[:runtime.Callers(3, counters)])
	ours := reflect.TypeFor[stop]().PkgPath() + ".Func["
	var stack strings.Builder
	for more := true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); strings.HasPrefix(frame.Function, ours) {
			break
		}
		if !strings.HasPrefix(frame.Function, "runtime.") {
			fmt.Fprintf(&stack, "\n  in %s (%s:%d)", path.Base(frame.Function), frame.File, frame.Line)
		}
	}
	return stack.String()
}

func widen[T tensor.Float](data []T, shape tensor.Shape) tensor.Tensor[float64] {
	if shape.Len() != len(data) {
		shape = tensor.Shape{len(data)} // the comparison reports both shapes
	}
	return tensor.Convert[float64](tensor.Of(data, shape...))
}
