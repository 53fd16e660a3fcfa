// Package lab runs the block experiments. They are composed from goblock's public layers and operations,
// so the production block has no switches for them.
package lab

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/tools/internal/count"
)

// Range sums up one figure over the seeds.
type Range struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

// rangeOf is all NaN if any value is, since a run that diverged must not be hidden by the others.
func rangeOf(values []float64) Range {
	sorted := slices.Sorted(slices.Values(values)) // NaN comes first
	if first := sorted[0]; math.IsNaN(first) {
		return Range{first, first, first}
	}
	last := len(sorted) - 1
	return Range{(sorted[last/2] + sorted[(last+1)/2]) / 2, sorted[0], sorted[last]}
}

// across returns the range at each index of curves that are equally long.
func across(curves [][]float64) []Range {
	ranges, column := make([]Range, len(curves[0])), make([]float64, len(curves))
	for i := range ranges {
		for j, curve := range curves {
			column[j] = curve[i]
		}
		ranges[i] = rangeOf(column)
	}
	return ranges
}

// size is a whole-number key of --set, with where it goes and its bounds.
type size struct {
	key       string
	value     *int
	low, high int
}

// readSettings fills in the sizes that text gives. Any key but theirs and the others named is an error.
func readSettings(text string, sizes []size, others ...string) (suite.Settings, error) {
	keys := slices.Clone(others)
	for _, s := range sizes {
		keys = append(keys, s.key)
	}
	for pair := range strings.SplitSeq(text, ",") {
		key, _, _ := strings.Cut(pair, "=")
		if key = strings.TrimSpace(key); key != "" && !slices.Contains(keys, key) {
			return suite.Settings{}, fmt.Errorf("--set: this experiment has no key %q; its keys are %s", key, strings.Join(keys, ", "))
		}
	}
	settings, err := suite.ParseSettings(text, keys...)
	if err != nil {
		return settings, err
	}
	for _, s := range sizes {
		if *s.value, err = settings.Int(s.key, *s.value); err != nil {
			return settings, err
		}
		if *s.value < s.low || *s.value > s.high {
			return settings, fmt.Errorf("--set: %s is %d, and must be from %d to %d", s.key, *s.value, s.low, s.high)
		}
	}
	return settings, nil
}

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
