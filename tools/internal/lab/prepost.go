package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"
	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/peer"
	"github.com/torchparity/torchparity/tools/internal/scratch"
	"github.com/torchparity/torchparity/tools/internal/table"
)

// PrePost trains pre-norm and post-norm stacks to sort digits, with and without warmup.
type PrePost struct {
	Blocks
	Digits int     `json:"vocab_size"`
	Rate   float64 `json:"lr"`
	Steps  int     `json:"steps"`
	Warmup int     `json:"warmup"`
}

const (
	beta1, beta2 = 0.9, 0.98
	// finalSteps are averaged into the final loss, since one batch's loss is noisy.
	finalSteps = 20
)

// NewPrePost returns the experiment with --set applied.
func NewPrePost(set string) (PrePost, error) {
	e := PrePost{
		Blocks: Blocks{Layers: 24, DModel: 64, Heads: 4, FeedForward: 256, Activation: "gelu", Batch: 32, Seq: 16, Seeds: 3},
		Digits: 10, Rate: 3e-3, Steps: 300, Warmup: 200,
	}
	own := []size{{"steps", &e.Steps, 1, 100_000}, {"warmup", &e.Warmup, 1, 100_000}, {"vocab_size", &e.Digits, 2, 1000}}
	settings, err := e.read(set, own, "lr")
	if err != nil {
		return e, err
	}
	e.Rate, err = settings.Float("lr", e.Rate)
	return e, err
}

// Arm is one of the four things compared.
type Arm struct {
	NormFirst bool `json:"norm_first"`
	// Warmup is in steps, and 0 for none.
	Warmup int `json:"warmup"`
}

func (a Arm) String() string {
	name := "post-norm"
	if a.NormFirst {
		name = "pre-norm"
	}
	if a.Warmup > 0 {
		name += ", warmup"
	}
	return name
}

// Run is one training run.
type Run struct {
	Arm
	Seed      int     `json:"seed"`
	FinalLoss float64 `json:"final_loss"`
	// Losses has the loss before each step.
	Losses []float64 `json:"losses"`
}

// Summary is one arm over the seeds.
type Summary struct {
	Arm
	FinalLoss Range `json:"final_loss"`
}

// PrePostResult holds the runs arm by arm.
type PrePostResult struct {
	Settings PrePost   `json:"settings"`
	Summary  []Summary `json:"summary"`
	Runs     []Run     `json:"runs"`
}

func (e PrePost) arms() []Arm {
	return []Arm{{true, 0}, {true, e.Warmup}, {false, 0}, {false, e.Warmup}}
}

// Work is the total that Run reports to progress.
func (e PrePost) Work() int { return len(e.arms()) * e.Seeds * e.Steps }

// Run does the experiment. Any goroutine may call progress.
func (e PrePost) Run(ctx context.Context, progress func(int64)) (*PrePostResult, error) {
	r := &PrePostResult{Settings: e}
	for _, arm := range e.arms() {
		for seed := range e.Seeds {
			r.Runs = append(r.Runs, Run{Arm: arm, Seed: seed})
		}
	}
	err := sideBySide(ctx, len(r.Runs), func(ctx context.Context, p *op.Pass[float32], index int) error {
		s, err := e.newSorter(r.Runs[index])
		if err != nil {
			return err
		}
		return e.train(ctx, p, s, &r.Runs[index], progress)
	})
	if err != nil {
		return nil, err
	}
	for runs := range slices.Chunk(r.Runs, e.Seeds) {
		var finals []float64
		for _, run := range runs {
			finals = append(finals, run.FinalLoss)
		}
		r.Summary = append(r.Summary, Summary{runs[0].Arm, rangeOf(finals)})
	}
	return r, nil
}

// sorter reads digits, and says at each position which digit stands there once they are sorted.
type sorter struct {
	weights   goblock.Weights[float32]
	embedding *goblock.Embedding[float32]
	stack     *goblock.Stack[float32]
	head      *goblock.Linear[float32]
}

func (e PrePost) newSorter(run Run) (*sorter, error) {
	w, blocks := goblock.Random[float32](uint64(run.Seed)), e.stack()
	blocks.NormFirst, blocks.FinalNorm = run.NormFirst, run.NormFirst
	tables := blocks
	tables.Kind, tables.Vocab, tables.Context = goblock.GPT, e.Digits, e.Seq
	s := &sorter{w, goblock.NewEmbedding(w, tables), goblock.NewStack(w, blocks), goblock.NewLinear(w.At("head"), e.DModel, e.Digits, true)}
	return s, w.Err()
}

// batches returns a source of fresh examples. Every arm of one seed sees the same ones.
func (e PrePost) batches(seed int) func() (digits, sorted []int64) {
	random := rand.New(rand.NewPCG(uint64(seed), 1))
	return func() (digits, sorted []int64) {
		digits = make([]int64, e.Batch*e.Seq)
		for i := range digits {
			digits[i] = random.Int64N(int64(e.Digits))
		}
		sorted = slices.Clone(digits)
		for example := range slices.Chunk(sorted, e.Seq) {
			slices.Sort(example)
		}
		return digits, sorted
	}
}

// train fills in run's losses.
func (e PrePost) train(ctx context.Context, p *op.Pass[float32], s *sorter, run *Run, progress func(int64)) error {
	adam, next := goblock.NewAdam(s.weights, e.Rate), e.batches(run.Seed)
	adam.Beta1, adam.Beta2, adam.Schedule = beta1, beta2, goblock.LinearWarmup(run.Warmup)
	for range e.Steps {
		digits, sorted := next()
		p.Reset()
		x := s.stack.Apply(p, s.embedding.Apply(p, e.layout(), digits, nil, 0), goblock.Context[float32]{})
		loss, err := p.CrossEntropy(s.head.Apply(p, x), sorted, 0, op.IgnoreIndex)
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		run.Losses = append(run.Losses, float64(loss.Data[0]))
		p.Backward(loss, nil)
		if err := adam.Step(p); err != nil {
			return err
		}
		progress(1)
	}
	run.FinalLoss = trailingMean(run.Losses, e.finalSteps())
	return nil
}

// finalSteps is fewer in a short run, whose loss is still falling.
func (e PrePost) finalSteps() int { return min(finalSteps, max(e.Steps/10, 1)) }

func trailingMean(values []float64, count int) float64 {
	last := values[max(len(values)-count, 0):]
	return floats.Sum(last) / float64(len(last))
}

func (e PrePost) title() string {
	return fmt.Sprintf("Sorting %d digits: %s\nBatch %d, Adam at %g, %s", e.Seq, e.describe(), e.Batch, e.Rate, english.Plural(e.Steps, "step", ""))
}

// Print writes a row for each arm.
func (r *PrePostResult) Print(w io.Writer) {
	e := r.Settings
	fmt.Fprintf(w, "%s, warmup of %d, %s\n\n", e.title(), e.Warmup, english.Plural(e.Seeds, "seed", ""))
	rows := [][]string{{"final loss", "median", "lowest", "highest"}}
	for _, s := range r.Summary {
		rows = append(rows, []string{s.String(), lossText(s.FinalLoss.Median), lossText(s.FinalLoss.Min), lossText(s.FinalLoss.Max)})
	}
	fmt.Fprint(w, table.Text(rows))
	fmt.Fprintf(w, "\nThe final loss is the mean over the last %s. Guessing gives %.2f.\n",
		english.Plural(e.finalSteps(), "step", ""), math.Log(float64(e.Digits)))
}

func lossText(loss float64) string {
	if math.IsNaN(loss) || math.IsInf(loss, 0) {
		return "diverged"
	}
	return fmt.Sprintf("%.3f", loss)
}

// Figure has each arm's loss, smoothed as the final loss is.
func (r *PrePostResult) Figure() Figure {
	e := r.Settings
	p := panel{title: fmt.Sprintf("%s, rate %g", english.Plural(e.Layers, "layer", ""), e.Rate), x: "step", y: "loss"}
	for runs := range slices.Chunk(r.Runs, e.Seeds) {
		smoothed := make([][]float64, len(runs))
		for seed, run := range runs {
			for step := range run.Losses {
				smoothed[seed] = append(smoothed[seed], trailingMean(run.Losses[:step+1], e.finalSteps()))
			}
		}
		p.curves = append(p.curves, curve{name: runs[0].String(), points: across(smoothed)})
	}
	return Figure{p}
}

// Race is one pre-norm run without warmup, done by goblock and by PyTorch from the same weights on the same batches.
type Race struct {
	Settings PrePost `json:"settings"`
	Threads  int     `json:"threads"`
	Rounds   int     `json:"rounds"`
	PyTorch  string  `json:"pytorch"`
	// Runs has goblock's run.
	Runs    []Run    `json:"runs"`
	Results []Timing `json:"results"`
	// Ratio is PyTorch's time over goblock's.
	Ratio float64 `json:"ratio"`
	// Agree says that the first losses were equal to rounding. Later ones part, as training amplifies it.
	Agree bool `json:"agree"`
}

// Timing is one engine's side of a Race.
type Timing struct {
	Engine    string  `json:"engine"`
	MedianMS  float64 `json:"median_ms"`
	FinalLoss float64 `json:"final_loss"`
}

const (
	// RaceRounds is how often each engine does the run, in turn.
	RaceRounds = 2

	comparedSteps, lossTolerance = 3, 1e-3
)

// Race times the run in both engines, on all cores. It reports each step of either to progress.
func (e PrePost) Race(ctx context.Context, python string, progress func(int64)) (*Race, error) {
	p, err := op.NewPass[float32](op.Options{})
	if err != nil {
		return nil, err
	}
	p.Record = true
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	start := Run{Arm: Arm{NormFirst: true}}
	if err := e.export(dir, start); err != nil {
		return nil, err
	}
	twin, err := peer.Start(ctx, peer.Options{Engine: peer.PyTorch, Python: python, Threads: p.Threads()})
	if err != nil {
		return nil, err
	}
	defer twin.Close()

	var ours Run
	var theirs struct {
		Seconds float64
		Losses  []*float64 // null is not finite
	}
	var ourTimes, theirTimes []float64
	for range RaceRounds {
		ours = start
		s, err := e.newSorter(ours)
		if err != nil {
			return nil, err
		}
		began := time.Now()
		if err := e.train(ctx, p, s, &ours, progress); err != nil {
			return nil, err
		}
		ourTimes = append(ourTimes, 1e3*time.Since(began).Seconds())
		if err := twin.Call("train_sorter", map[string]any{"folder": dir, "settings": e, "betas": []float64{beta1, beta2}}, &theirs); err != nil {
			return nil, err
		}
		theirTimes = append(theirTimes, 1e3*theirs.Seconds)
		progress(int64(e.Steps))
	}

	r := &Race{Settings: e, Threads: p.Threads(), Rounds: RaceRounds, PyTorch: twin.Version, Runs: []Run{ours}, Agree: true}
	losses := make([]float64, len(theirs.Losses))
	for step, loss := range theirs.Losses {
		if losses[step] = math.NaN(); loss != nil {
			losses[step] = *loss
		}
		if step < comparedSteps && !(math.Abs(losses[step]-ours.Losses[step]) <= lossTolerance*losses[step]) {
			r.Agree = false
		}
	}
	r.Results = []Timing{
		{"goblock", rangeOf(ourTimes).Median, ours.FinalLoss},
		{peer.PyTorch, rangeOf(theirTimes).Median, trailingMean(losses, e.finalSteps())},
	}
	r.Ratio = r.Results[1].MedianMS / r.Results[0].MedianMS
	return r, nil
}

// export writes a run's first weights and all its batches.
func (e PrePost) export(dir string, run Run) error {
	s, err := e.newSorter(run)
	if err != nil {
		return err
	}
	if err := s.weights.Save(filepath.Join(dir, "weights.safetensors")); err != nil {
		return err
	}
	all, next := tensor.Of[int64](nil, e.Steps, e.Batch, e.Seq), e.batches(run.Seed)
	for range e.Steps {
		digits, _ := next()
		all.Data = append(all.Data, digits...)
	}
	return tensorfile.Save(filepath.Join(dir, "inputs.safetensors"), tensorfile.Tensors{"digits": tensorfile.From(all)})
}

// Print writes both times.
func (r *Race) Print(w io.Writer) {
	fmt.Fprintf(w, "%s, pre-norm, no warmup\n%s, PyTorch %s, medians of %d rounds\n\n",
		r.Settings.title(), english.Plural(r.Threads, "thread", ""), r.PyTorch, r.Rounds)
	rows := [][]string{{"engine", "seconds", "final loss"}}
	for _, t := range r.Results {
		rows = append(rows, []string{t.Engine, fmt.Sprintf("%.2f", t.MedianMS/1e3), lossText(t.FinalLoss)})
	}
	fmt.Fprint(w, table.Text(rows))
	verdict := fmt.Sprintf("PyTorch takes %.2f times as long.", r.Ratio)
	if !r.Agree {
		verdict = "The first losses differ by more than rounding, so the times are not of the same work."
	}
	fmt.Fprintf(w, "\n%s\n", verdict)
}
