// Package builtin makes goblock an implementation under test, through its public API alone.
package builtin

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/op"
)

// Goblock answers cases with goblock. The zero value uses the fastest kernels.
type Goblock struct{ op.Options }

// New returns goblock with the fastest kernels.
func New() Goblock { return Goblock{} }

// Run answers the cases, several at a time.
func (g Goblock) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	answers := make([]conformance.Answer, len(cases))
	var next atomic.Int64
	var group errgroup.Group
	for range workers(cases) {
		group.Go(func() error {
			single, err := op.NewPass[float32](g.Options)
			if err != nil {
				return err
			}
			double, err := op.NewPass[float64](g.Options)
			for i := int(next.Add(1)) - 1; err == nil && i < len(cases); i = int(next.Add(1)) - 1 {
				if cases[i].Config.DType == suite.Float64 {
					answers[i] = answer(double, cases[i])
				} else {
					answers[i] = answer(single, cases[i])
				}
				err = ctx.Err()
			}
			return err
		})
	}
	return answers, group.Wait()
}

// workers is 1 if any model is large, so that one at a time is in memory. Its operations use all cores.
func workers(cases []*suite.Case) int {
	const largeWidth = 256
	if slices.ContainsFunc(cases, func(c *suite.Case) bool { return c.Config.DModel >= largeWidth }) {
		return 1
	}
	return runtime.GOMAXPROCS(0)
}
