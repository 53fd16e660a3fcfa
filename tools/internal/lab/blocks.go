package lab

import (
	"cmp"
	"context"
	"fmt"
	"runtime"

	"github.com/dustin/go-humanize/english"
	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/tools/internal/count"
)

// Blocks are the sizes that both experiments have, under the keys of --set.
type Blocks struct {
	Layers      int    `json:"num_layers"`
	DModel      int    `json:"d_model"`
	Heads       int    `json:"nhead"`
	FeedForward int    `json:"dim_feedforward"`
	Activation  string `json:"activation"`
	Batch       int    `json:"batch"`
	Seq         int    `json:"seq"`
	Seeds       int    `json:"seeds"`
}

// maxBytes refuses a mistyped size before it can exhaust the machine.
const maxBytes = 4e9

// read applies --set, which may also hold an experiment's own sizes and other keys.
func (b *Blocks) read(text string, own []size, others ...string) (suite.Settings, error) {
	const large = 1 << 16
	settings, err := readSettings(text, append([]size{
		{"num_layers", &b.Layers, 1, 1000}, {"seeds", &b.Seeds, 1, 100},
		{"d_model", &b.DModel, 1, large}, {"nhead", &b.Heads, 1, large}, {"dim_feedforward", &b.FeedForward, 1, large},
		{"batch", &b.Batch, 1, large}, {"seq", &b.Seq, 1, large},
	}, own...), append(others, "activation")...)
	if err != nil {
		return settings, err
	}
	b.Activation = cmp.Or(settings.Value("activation"), b.Activation)
	counts, err := count.Of(b.stack(), count.Load{Batch: b.Batch, Seq: b.Seq, ValueBytes: 8})
	if err != nil {
		return settings, fmt.Errorf("--set: %w", err)
	}
	if need := 4*counts.Memory.Weights + 2*counts.Memory.Activations; need > maxBytes {
		return settings, fmt.Errorf("--set: one run could take %.3g GB, and the limit is %.3g GB", need/1e9, maxBytes/1e9)
	}
	return settings, nil
}

func (b Blocks) stack() goblock.Config {
	return goblock.Config{
		Kind: goblock.Encoder, Layers: b.Layers, DModel: b.DModel, Heads: b.Heads, FeedForward: b.FeedForward,
		Activation: goblock.Activation(b.Activation), BatchFirst: true,
	}
}

func (b Blocks) layout() op.Layout { return op.Layout{Batch: b.Batch, Length: b.Seq, BatchFirst: true} }

func (b Blocks) describe() string {
	return fmt.Sprintf("%s, d_model %d, %s, ff %d, %s", english.Plural(b.Layers, "layer", ""), b.DModel,
		english.Plural(b.Heads, "head", ""), b.FeedForward, b.Activation)
}

// sideBySide does independent runs, each on a pass of its own. Runs that each have one core never wait for
// each other, and a result does not depend on the number of threads.
func sideBySide[T tensor.Float](ctx context.Context, runs int, run func(ctx context.Context, p *op.Pass[T], index int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	cores := runtime.GOMAXPROCS(0)
	group.SetLimit(cores)
	for index := range runs {
		group.Go(func() error {
			p, err := op.NewPass[T](op.Options{Threads: max(cores/runs, 1)})
			if err = cmp.Or(err, ctx.Err()); err != nil {
				return err
			}
			p.Record = true
			return run(ctx, p, index)
		})
	}
	return group.Wait()
}
