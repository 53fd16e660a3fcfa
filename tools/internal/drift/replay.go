package drift

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

func checkCases(cases []*suite.Case) error {
	if len(cases) == 0 {
		return errors.New("there is no case to run")
	}
	for _, c := range cases {
		hasMasks := slices.ContainsFunc(c.Inputs.Names(), func(name string) bool { return strings.HasPrefix(name, keepPrefix) })
		if c.Config.DropsOut() && c.Config.Dropout < 1 && !hasMasks {
			return fmt.Errorf("case %s trains with dropout, and its inputs have no keep-masks: each version would draw its own", c.Name)
		}
	}
	return nil
}

const keepPrefix = "keep."

// replay is the workload of stored cases, which pyref/replay.py answers as any candidate would.
func (o Options) replay(ctx context.Context, s *side, indices []int, why purpose) ([]*outcome, error) {
	flags := []string{"--device", o.Device}
	if s.fused {
		flags = append(flags, "--fused")
	}
	if o.Module != "" {
		flags = append(flags, "--against", o.Module)
	}
	if why != repeating {
		flags = append(flags, "--measure")
	}
	if why == tracing && o.Path == Plain {
		flags = append(flags, "--stages", "hooks")
	} else if why == tracing {
		flags = append(flags, "--stages", "isolated")
	}
	cases := make([]*suite.Case, len(indices))
	for i, index := range indices {
		cases[i] = o.Cases[index]
	}

	var answers []conformance.Answer
	failure, err := s.launch(ctx, "replay.py", func(args []string) (err error) {
		answers, err = o.answerInParallel(ctx, append(args, flags...), cases)
		return err
	})
	if err := cmp.Or(err, failure); err != nil {
		return nil, err
	}
	outcomes := make([]*outcome, len(cases))
	for i, answer := range answers {
		outcomes[i] = answeredOutcome(answer, cases[i].Config.DType)
	}
	return outcomes, nil
}

// answerInParallel shares the cases among a few processes, since each computes on one thread.
func (o Options) answerInParallel(ctx context.Context, args []string, cases []*suite.Case) ([]conformance.Answer, error) {
	const worthAnImport, maxProcesses = 100, 4 // cases that take as long as importing PyTorch
	processes := max(1, min(len(cases)/worthAnImport, runtime.GOMAXPROCS(0), maxProcesses))
	share := (len(cases) + processes - 1) / processes
	answers := make([]conformance.Answer, len(cases))
	group, ctx := errgroup.WithContext(ctx)
	for start := 0; start < len(cases); start += share {
		group.Go(func() error {
			some, err := (&subprocess.Command{Args: args, Timeout: o.Timeout}).Run(ctx, cases[start:min(start+share, len(cases))])
			copy(answers[start:], some)
			return err
		})
	}
	return answers, group.Wait()
}

// raisedOutcome reads an error as the Python programs write it: one line, and then where it was raised.
func raisedOutcome(text string) *outcome {
	message, place, _ := strings.Cut(text, "\nat ")
	return &outcome{raised: message, raisedAt: cmp.Or(place, "forward")}
}

// answeredOutcome reads the tensors that pyref/replaying/case.py describes.
func answeredOutcome(answer conformance.Answer, dtype string) *outcome {
	switch {
	case answer.Err != nil:
		return raisedOutcome(answer.Err.Error())
	case answer.Skip != "":
		return &outcome{skipped: answer.Skip}
	}
	var names []string
	for name := range answer.Tensors {
		if name, found := strings.CutPrefix(name, "order/"); found {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b string) int {
		return cmp.Compare(answer.Tensors["order/"+a].Data[0], answer.Tensors["order/"+b].Data[0])
	})

	result := &outcome{}
	for _, name := range names {
		v := value{name: name, Tensor: answer.Tensors[name], wide: answer.Tensors["wide/"+name]}
		v.ulp = conformance.OwnError(dtype, v.Data, 0)
		v.ownError, v.widening = v.ulp, v.ulp/conformance.OwnError(suite.Float64, v.Data, 0)
		if gaps := answer.Tensors["gaps/"+name].Data; len(gaps) > 0 {
			v.ownError = conformance.OwnError(dtype, v.Data, gaps[0], gaps[1:]...)
		}
		if (suite.Expected{Name: name}).IsStage() {
			result.stages = append(result.stages, v)
		} else {
			result.results = append(result.results, v)
		}
	}
	if output, _ := find(result.results, suite.Output); !output.wide.Absent() {
		if change := compareValues(value{Tensor: output.wide}, output, output.ownError); change.level == behaviour {
			result.wrongBy = change.maxDiff
		}
	}
	return result
}
