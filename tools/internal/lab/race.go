package lab

import (
	"context"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/peer"
	"github.com/torchparity/torchparity/tools/internal/scratch"
	"github.com/torchparity/torchparity/tools/internal/table"
)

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
