package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize/english"
	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/tools/internal/table"
)

// Gradients asks what residuals and norms each do for the gradient that reaches the bottom of a deep stack.
// It runs in float64, since without them the gradient leaves float32's range.
type Gradients struct {
	Blocks
	// Stds are the standard deviations of the weights. Each is tried in turn.
	Stds []float64 `json:"stds"`
}

// NewGradients returns the experiment with --set applied.
func NewGradients(set string) (Gradients, error) {
	g := Gradients{
		Blocks{Layers: 32, DModel: 16, Heads: 4, FeedForward: 64, Activation: "gelu", Batch: 1, Seq: 4, Seeds: 25},
		[]float64{0.1, 0.25},
	}
	settings, err := g.read(set, nil, "std")
	if err != nil || !settings.Has("std") {
		return g, err
	}
	std, err := settings.Float("std", 0)
	if g.Stds = []float64{std}; err == nil && std <= 0 {
		err = errors.New("--set: std must be above 0")
	}
	return g, err
}

// Ablation says which of the two a block keeps.
type Ablation struct {
	Name     string `json:"name"`
	Residual bool   `json:"residual"`
	Norm     bool   `json:"norm"`
}

var ablations = []Ablation{{"both", true, true}, {"residual alone", true, false}, {"norm alone", false, true}, {"neither", false, false}}

// Flow is the gradient through one kind of stack.
type Flow struct {
	Ablation
	Std float64 `json:"std"`
	// Norms has the gradient's L2 norm at the input, and then after each block. Seeds has the same for each seed.
	Norms []Range     `json:"gradient_norms"`
	Seeds [][]float64 `json:"by_seed"`
}

// GradientsResult holds a Flow for each standard deviation and ablation.
type GradientsResult struct {
	Settings Gradients `json:"settings"`
	Flows    []Flow    `json:"flows"`
}

// Work is the total that Run reports to progress.
func (g Gradients) Work() int { return len(g.Stds) * len(ablations) * g.Seeds }

// Run does the experiment. Any goroutine may call progress.
func (g Gradients) Run(ctx context.Context, progress func(int64)) (*GradientsResult, error) {
	var flows []Flow
	for _, std := range g.Stds {
		for _, ablation := range ablations {
			flows = append(flows, Flow{Ablation: ablation, Std: std, Seeds: make([][]float64, g.Seeds)})
		}
	}
	err := sideBySide(ctx, g.Work(), func(_ context.Context, p *op.Pass[float64], index int) (err error) {
		defer progress(1)
		flow, seed := flows[index/g.Seeds], index%g.Seeds
		w, input, direction := g.draw(flow.Std, seed)
		flow.Seeds[seed], err = g.measure(p, flow.Ablation, w, input, direction)
		return err
	})
	if err != nil {
		return nil, err
	}
	for i := range flows {
		flows[i].Norms = across(flows[i].Seeds)
	}
	return &GradientsResult{g, flows}, nil
}

// draw gives every ablation of one seed the same numbers. Norms have a gain of 1.
func (g Gradients) draw(std float64, seed int) (w goblock.Weights[float64], input, direction []float64) {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	normal := func(count int, std float64) []float64 {
		values := make([]float64, count)
		for i := range values {
			values[i] = std * random.NormFloat64()
		}
		return values
	}
	w = goblock.Filled(func(p goblock.Parameter) []float64 {
		if len(p.Shape) == 1 {
			return slices.Repeat([]float64{1}, p.Shape[0])
		}
		return normal(p.Shape.Len(), std)
	})
	return w, normal(g.layout().Rows()*g.DModel, 1), normal(g.layout().Rows()*g.DModel, 1)
}

// measure returns the norm of the gradient of sum(output·direction) at each depth.
func (g Gradients) measure(p *op.Pass[float64], keep Ablation, w goblock.Weights[float64], input, direction []float64) ([]float64, error) {
	type value = *op.Value[float64]
	config := g.stack()
	config.NoBias = true
	normed := func(w goblock.Weights[float64], x value) value {
		if keep.Norm {
			return goblock.NewNorm(w, config).Apply(p, x)
		}
		return x
	}
	joined := func(x, branch value) value {
		if keep.Residual {
			return p.Add(x, branch)
		}
		return branch
	}

	x, zeros := p.Input("0", g.layout(), input), make([]float64, len(input))
	for depth := range g.Layers {
		layer := w.At("layers").At(strconv.Itoa(depth))
		attention, feedForward := goblock.NewAttention(layer.At("self_attn"), config), goblock.NewFeedForward(layer, config)
		x = joined(x, attention.Self(p, normed(layer.At("norm1"), x), op.Masks[float64]{}, nil))
		x = joined(x, feedForward.Apply(p, normed(layer.At("norm2"), x)))
		// An input of zeros changes nothing, and its gradient is that of what it is added to.
		x = p.Add(x, p.Input(strconv.Itoa(depth+1), g.layout(), zeros))
	}
	p.Backward(normed(w.At("norm"), x), direction)

	norms := make([]float64, g.Layers+1)
	for depth := range norms {
		norms[depth] = floats.Norm(p.InputGradient(strconv.Itoa(depth)).Data, 2)
	}
	return norms, w.Err()
}

// Print writes a table for each standard deviation, at up to nine depths.
func (r *GradientsResult) Print(w io.Writer) {
	g := r.Settings
	fmt.Fprintf(w, "Gradient norm by depth: %s, %s, no biases\n", g.describe(), english.Plural(g.Seq, "token", ""))
	fmt.Fprintf(w, "Medians of %s. Depth 0 is the input.\n", english.Plural(g.Seeds, "seed", ""))
	for flows := range slices.Chunk(r.Flows, len(ablations)) {
		row := func(label string, cell func(Flow) string) []string {
			cells := []string{label}
			for _, flow := range flows {
				cells = append(cells, cell(flow))
			}
			return cells
		}
		rows := [][]string{row(fmt.Sprintf("weight std %g", flows[0].Std), func(f Flow) string { return f.Name })}
		for depth, stride := g.Layers, (g.Layers+7)/8; depth > -stride; depth -= stride {
			shown := max(depth, 0)
			rows = append(rows, row(fmt.Sprint("depth ", shown), func(f Flow) string { return magnitude(f.Norms[shown].Median) }))
		}
		rows = append(rows,
			row("  lowest seed", func(f Flow) string { return magnitude(f.Norms[0].Min) }),
			row("  highest seed", func(f Flow) string { return magnitude(f.Norms[0].Max) }))
		fmt.Fprint(w, "\n", table.Text(rows))
	}
}

func magnitude(x float64) string {
	if math.IsNaN(x) || math.IsInf(x, 0) {
		return "overflow"
	}
	return fmt.Sprintf("%.3g", x)
}

// Figure has a panel for each standard deviation.
func (r *GradientsResult) Figure() Figure {
	var figure Figure
	for flows := range slices.Chunk(r.Flows, len(ablations)) {
		panel := panel{title: fmt.Sprintf("Weight std %g", flows[0].Std), x: "depth (0 is the input)", y: "gradient norm", logarithmic: true}
		for _, flow := range flows {
			panel.curves = append(panel.curves, curve{name: flow.Name, points: flow.Norms})
		}
		figure = append(figure, panel)
	}
	return figure
}
