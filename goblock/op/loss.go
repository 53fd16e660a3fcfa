package op

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// IgnoreIndex is the target that PyTorch's cross-entropy leaves out by default.
const IgnoreIndex = -100

// CrossEntropy returns the mean loss, one number, over the tokens whose target is not ignore.
// smoothing is the share of the probability that is spread evenly over all classes.
// With no token left the loss is NaN, as in PyTorch.
func (p *Pass[T]) CrossEntropy(logits *Value[T], targets []int64, smoothing float64, ignore int64) (*Value[T], error) {
	if logits == nil {
		return nil, errors.New("the logits are nil")
	}
	if len(targets) != logits.Rows() {
		return nil, fmt.Errorf("there are %d targets for %d tokens", len(targets), logits.Rows())
	}
	if !(smoothing >= 0 && smoothing <= 1) {
		return nil, fmt.Errorf("label smoothing is %v, and must lie between 0 and 1", smoothing)
	}
	counted := 0.0
	for row, target := range targets {
		if target == ignore {
			continue
		}
		if counted++; target < 0 || target >= int64(logits.Width) {
			return nil, fmt.Errorf("target %d is %d, and there are %d classes", row, target, logits.Width)
		}
	}

	// slopes holds exp(logit - largest) at first, and then the gradient of the mean.
	slopes, losses, even := p.like(logits), make([]float64, len(targets)), smoothing/float64(logits.Width)
	p.engine.Each(len(targets), 12*logits.Width, func(row int) {
		in, out, target := logits.row(logits.Data, row), slopes.row(slopes.Data, row), targets[row]
		if target == ignore {
			clear(out)
			return
		}
		largest := slices.Max(in)
		p.engine.Exp(out, in, largest)
		var sum, gaps float64
		for class := range in {
			sum, gaps = sum+float64(out[class]), gaps+float64(largest-in[class])
		}
		losses[row] = math.Log(sum) + (1-smoothing)*float64(largest-in[target])
		if smoothing > 0 { // a logit may be -Inf otherwise
			losses[row] += even * gaps
		}
		hit, weight := float64(out[target]), 1/sum
		for class := range out {
			out[class] = T((float64(out[class])*weight - even) / counted)
		}
		out[target] = T((hit*weight - even - (1 - smoothing)) / counted)
	})

	loss, total := p.value(Layout{Batch: 1, Length: 1}, 1), 0.0
	for _, each := range losses {
		total += each
	}
	loss.Data[0] = T(total / counted)
	if p.Record {
		p.record(loss, func(grad []T) {
			for i := range slopes.Data {
				slopes.Data[i] *= grad[0]
			}
			p.accumulate(logits, slopes.Data)
		})
	}
	return loss, nil
}
