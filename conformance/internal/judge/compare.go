package judge

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Compare judges one answer by its output and any gradients.
func Compare(c *suite.Case, answer Answer) CaseResult { return compare(c, answer, false) }

// CompareStages also fails an answer that lacks a recorded stage, or differs in one.
func CompareStages(c *suite.Case, answer Answer) CaseResult { return compare(c, answer, true) }

func compare(c *suite.Case, answer Answer, stagesCount bool) CaseResult {
	result := CaseResult{
		Name: c.Name, Group: c.Group, DType: c.Config.DType, Status: Failed,
		MaxDiff: NoNumber, Threshold: NoNumber, Unread: answer.Unread,
	}
	_, hasOutput := c.Expect(suite.Output)
	switch {
	case answer.Err != nil:
		result.Message = answer.Err.Error()
	case answer.Skip != "":
		result.Status, result.Message = Skipped, answer.Skip
	case !hasOutput:
		result.Message = "the case has no expected output"
	default:
		result.compareTensors(c, answer, stagesCount)
	}
	if result.Status == Failed && result.Message != "" {
		result.Log = answer.Log
	}
	if c.Changed != nil {
		result.Status, result.Message = Failed, strings.TrimSuffix(c.Changed.Error()+"; "+result.Message, "; ")
	}
	return result
}

func (r *CaseResult) compareTensors(c *suite.Case, answer Answer, stagesCount bool) {
	r.Status = Passed
	r.Stages = make([]StageResult, 0, len(c.Expected))
	worst := -1.0
	for _, want := range c.Expected {
		got, answered := answer.Tensors[want.Name]
		decides := stagesCount || !want.IsStage()
		// A class's further outputs go by their places, so one of another shape is another thing.
		if !answered && !decides || want.IsFurtherOutput() && (!answered || !got.Shape.Equal(want.Value.Shape)) {
			continue
		}
		stage := compareTensor(want, got, answered)
		r.Stages = append(r.Stages, stage)
		if decides && stage.Status == Failed {
			r.Status, r.Message = Failed, cmp.Or(r.Message, stage.Message)
		}
		if s := Severity(stage.MaxDiff, stage.Threshold); !want.IsStage() && s > worst {
			worst, r.MaxDiff, r.Threshold = s, stage.MaxDiff, stage.Threshold
		}
	}
	if r.Status == Failed {
		r.Divergence = localise(c, answer, r.Stages, stagesCount)
	}
}

func compareTensor(want suite.Expected, got tensor.Tensor[float64], answered bool) StageResult {
	result := StageResult{
		Name: want.Name, Status: Failed, MaxDiff: NoNumber, Threshold: Number(want.Limit()),
	}
	switch {
	case !answered:
		result.Message = fmt.Sprintf("the answer has no tensor %q", want.Name)
	case !got.Shape.Equal(want.Value.Shape):
		result.Message = fmt.Sprintf("%s has shape %v, and must have shape %v", want.Name, got.Shape, want.Value.Shape)
	case len(got.Data) != len(want.Value.Data):
		result.Message = fmt.Sprintf("%s has %d values, and shape %v needs %d", want.Name, len(got.Data), got.Shape, len(want.Value.Data))
	default:
		_, diff, threshold := want.Worst(got.Data)
		result.MaxDiff, result.Threshold = Number(diff), Number(threshold)
		if result.MaxDiff <= result.Threshold { // false for NaN
			result.Status = Passed
		}
	}
	return result
}

// localise describes the first tensor that failed. A stage that is merely laid out in another shape
// says nothing about where the numbers went wrong, so it is passed over unless stages count.
func localise(c *suite.Case, answer Answer, stages []StageResult, stagesCount bool) *Divergence {
	first := stages[slices.IndexFunc(stages, func(s StageResult) bool {
		return s.Status == Failed && (s.Message == "" || stagesCount || !suite.Expected{Name: s.Name}.IsStage())
	})]
	divergence := &Divergence{
		Stage: first.Name, MaxDiff: first.MaxDiff, Threshold: first.Threshold, Got: NoNumber, Want: NoNumber,
	}
	if first.Message != "" {
		return divergence
	}
	got := answer.Tensors[first.Name]
	want, _ := c.Expect(first.Name)
	offset, _, _ := want.Worst(got.Data)
	divergence.Index = got.Shape.Index(offset)
	divergence.Got, divergence.Want = Number(got.Data[offset]), Number(want.Value.Data[offset])
	divergence.Map = mapErrors(c.Config, want, got)
	return divergence
}
