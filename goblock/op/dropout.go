package op

import (
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Dropout zeroes each element with probability rate and divides the rest by 1 - rate, in training only.
// site is the key of its mask in Keep.
func (p *Pass[T]) Dropout(site string, x *Value[T], rate float64) *Value[T] {
	dims := x.Dims()
	d := p.dropout(site, rate, dims[:])
	if !d.Active() {
		return x
	}
	y := p.like(x)
	p.engine.Drop(y.Data, x.Data, d)
	if p.Record {
		p.record(y, func(grad []T) {
			dx := p.like(x).Data
			p.engine.Drop(dx, grad, d)
			p.accumulate(x, dx)
		})
	}
	return y
}

func (p *Pass[T]) dropout(site string, rate float64, shape tensor.Shape) kernel.Dropout[T] {
	require(rate >= 0 && rate <= 1, "a dropout rate lies between 0 and 1")
	if !p.Training || rate == 0 {
		return kernel.Dropout[T]{}
	}
	var keep []bool
	if p.Keep != nil && rate < 1 { // PyTorch draws no mask at a rate of 1
		switch mask, given := p.Keep[site]; {
		case p.err != nil:
		case !given:
			p.err = fmt.Errorf("no keep-mask for %s, which needs one of shape %v", site, slices.Clone(shape))
		case !mask.Shape.Equal(shape) || mask.Validate() != nil:
			p.err = fmt.Errorf("the keep-mask for %s has shape %v and %d values, and needs shape %v",
				site, mask.Shape, len(mask.Data), slices.Clone(shape))
		default:
			keep = mask.Data
		}
	}
	return kernel.NewDropout[T](rate, p.random.Uint64(), keep)
}
