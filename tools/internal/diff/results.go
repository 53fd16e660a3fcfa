package diff

import (
	"context"
	"slices"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// compareResults covers every tensor that either side recorded, in the order computed.
func (c *folderComparison) compareResults(ctx context.Context, result *conformance.CaseResult, a, b *suite.Case) error {
	inA, inB := resultTensors(a), resultTensors(b)
	onlyInB := slices.DeleteFunc(slices.Clone(b.Expected), func(e suite.Expected) bool { return inA[e.Name] != nil })
	return c.judge(ctx, result, a.ID(), slices.Concat(a.Expected, onlyInB), inA, inB)
}

// judge lets each of the tensors in order move by as much as its own error explains.
func (c *folderComparison) judge(
	ctx context.Context, result *conformance.CaseResult, label string, order []suite.Expected, a, b tensorfile.Tensors,
) error {
	result.Status = conformance.Passed
	for _, e := range order {
		name, threshold := e.Name, conformance.Threshold(e.OwnError)
		d, err := c.meter.compare(ctx, label+": "+name, a[name], b[name])
		if err != nil {
			return err
		}
		if d.Kind == conformance.OtherValues && float64(maxDiff(d)) <= threshold {
			d.Status, d.Kind = conformance.Passed, conformance.Rounding
		}
		if d.Kind != conformance.Identical {
			c.diffs = append(c.diffs, d)
		}
		stage := conformance.StageResult{
			Name: name, Status: d.Status, MaxDiff: maxDiff(d), Threshold: conformance.Number(threshold), Message: explain(d),
		}
		result.Stages = append(result.Stages, stage)
		if result.Status == conformance.Failed {
			continue
		}
		// A case's figures are those of its first failure, or else of the result that came closest to one.
		closer := result.MaxDiff == 0 || !(stage.MaxDiff*result.Threshold <= result.MaxDiff*stage.Threshold)
		if d.Status != conformance.Passed || closer {
			result.MaxDiff, result.Threshold = stage.MaxDiff, stage.Threshold
		}
		if d.Status != conformance.Passed {
			if err := fail(result, stage, d, a[name], b[name]); err != nil {
				return err
			}
		}
	}
	return nil
}

func fail(result *conformance.CaseResult, stage conformance.StageResult, d conformance.TensorDiff, a, b *tensorfile.Tensor) (err error) {
	result.Status = conformance.Failed
	if stage.Message != "" {
		result.Message = stage.Name + ": " + stage.Message
	}
	if d.Index != nil {
		result.Divergence = divergenceOf(d, stage.Name, float64(stage.Threshold))
	}
	if d.Index != nil && d.Kind == conformance.OtherValues && a.Shape.Len() <= maxMappedElements {
		result.Divergence.Map, err = errorMap(a, b)
	}
	return err
}

// resultTensors gives results back the dtype that they were computed in, which decides what an ulp is.
func resultTensors(c *suite.Case) tensorfile.Tensors {
	tensors := tensorfile.Tensors{}
	for _, e := range c.Expected {
		tensors[e.Name] = tensorfile.From(e.Value).As(tensorfile.DType(c.Config.DType))
	}
	return tensors
}
