package reference

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Trace holds what a port wrote while it ran on one input: its output, and any other tensors. Only the output is read
// into memory.
type Trace tensorfile.Tensors

// Run implements judge.Implementation. Every case must be of the trace's own input.
func (trace Trace) Run(_ context.Context, cases []*suite.Case) ([]judge.Answer, error) {
	answers := make([]judge.Answer, len(cases))
	for i := 0; i < len(cases) && trace[suite.Output] != nil; i++ {
		want, _ := cases[i].Expect(suite.Output)
		output, err := tensorfile.Values[float64](trace[suite.Output])
		if err != nil {
			return nil, fmt.Errorf("the trace's output: %w", err)
		} else if len(output.Data) != len(want.Value.Data) {
			return nil, fmt.Errorf("the trace's output has shape %v, and the reference's %v; give that tensor another name, or write every position", output.Shape, want.Value.Shape)
		}
		// It may have no axis for the batch.
		answers[i].Tensors = map[string]tensor.Tensor[float64]{suite.Output: tensor.Of(output.Data, want.Value.Shape...)}
	}
	return answers, nil
}

// explainTrace judges a trace by its steps, whether or not its output is right.
func (a *against) explainTrace(ctx context.Context, trace Trace) error {
	t := a.trials[0]
	a.account.Untried = append(a.account.Untried, "any input but the trace's")
	shown := Shown{t.Case, maps.Clone(tensorfile.Tensors(trace))}
	maps.DeleteFunc(shown.Tensors, func(name string, stored *tensorfile.Tensor) bool {
		return t.Inputs[name] != nil || !stored.DType.IsFloat() || stored.Shape.Len() == 0
	})
	f, err := a.follow(ctx, []Shown{shown})
	if err != nil {
		return err
	}
	a.note(fmt.Sprintf("Of the trace's %s, %d were matched with steps of the reference.", judge.Plural(len(shown.Tensors), "tensor"), len(f.steps[t.Name])))
	_, hasOutput := t.Answer.Tensors[suite.Output]
	switch steps := f.steps[t.Name]; {
	case hasOutput && isRight(t):
		f.reportFaint(t)
	case hasOutput || f.has(isFaulty):
		t.Result.Message = ""
		f.acceptRounding([]*trial{t})
	case len(steps) == 0:
		return errors.New("the trace has no output, and none of its tensors is like a step of the reference")
	default:
		last := steps[len(steps)-1]
		return fmt.Errorf("the trace has no output, so there is no verdict. Its %s are right, as far as %s, which is its tensor %s",
			judge.Plural(len(steps), "step"), last.Stage, last.Tensor)
	}
	return nil
}
