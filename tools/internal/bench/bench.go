// Package bench times goblock's public API, alone or in turn with PyTorch, ONNX Runtime and OpenVINO.
// Every engine gets the same weights, inputs and threads, and its answer is checked before it is timed.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/peer"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/scratch"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Goblock is the name of our own engine.
const Goblock = "goblock"

// Options say how to time.
type Options struct {
	op.Options
	// Rounds is how many turns each engine gets. A turn lasts Turn, or one call if that is longer.
	Rounds int
	Turn   time.Duration

	// Peers are the engines to time beside goblock. Python runs PyTorch, and ONNXPython those that run its export.
	// Either may be empty, to be found or installed.
	Peers              []string
	Python, ONNXPython string

	Cache    pyenv.Cache // installs the peers
	Progress func(int64) // is called with 1 after each round of each job
}

// session is one run of the benchmarks.
type session struct {
	Options
	peers    []*peer.Peer
	exporter *peer.Peer // writes the model for the peers that run ONNX
	report   *Report
}

// Run times the jobs, which differ only in size. Its error is a *Mismatch if an answer is wrong.
func Run(ctx context.Context, jobs []Job, o Options) (*Report, error) {
	if jobs[0].Config.DType == suite.Float64 {
		return run[float64](ctx, jobs, o)
	}
	return run[float32](ctx, jobs, o)
}

func run[T tensor.Float](ctx context.Context, jobs []Job, o Options) (*Report, error) {
	o.Kernels = cmp.Or(o.Kernels, op.Kernels()[0])
	pass, err := op.NewPass[T](o.Options)
	if err != nil {
		return nil, err
	}
	if o.Threads > pass.Threads() {
		return nil, fmt.Errorf("%d threads were asked for, and this process may use %d", o.Threads, pass.Threads())
	}
	o.Threads = pass.Threads()
	s := &session{Options: o, report: newReport(jobs[0], o)}
	defer s.closePeers()
	if err := s.startPeers(ctx); err != nil {
		return nil, err
	}
	for _, job := range jobs {
		// The best of many tries, since whatever else the machine does can only lower a limit.
		s.report.PeakGFLOPS = max(s.report.PeakGFLOPS, pass.Peak()/1e9)
		if err := timeJob[T](ctx, s, job); err != nil {
			return nil, err
		}
	}
	s.report.PeakGFLOPS = max(s.report.PeakGFLOPS, pass.Peak()/1e9)
	if jobs[0].Config.Generate > 0 {
		s.report.BandwidthGBs = bandwidth(o.Threads) / 1e9
	}
	s.report.summarise()
	return s.report, nil
}

// contender is one way in which one engine runs a job.
type contender struct {
	engine, path string
	// turn calls it until a turn is over, and returns the seconds that each call took.
	turn func() ([]float64, error)
	// medians holds one time for each round.
	medians []float64
}

func timeJob[T tensor.Float](ctx context.Context, s *session, job Job) error {
	model, err := randomModel[T](job.Config)
	if err != nil {
		return err
	}
	w, err := newWorkload(job, model, s.Options.Options)
	if err != nil {
		return err
	}
	ours := Result{Engine: Goblock, Shape: job.shape()}
	if ours.WorkingBytes, err = allocated(w.call); err != nil {
		return err
	}
	checked, err := w.verify(s.Options.Options)
	if err != nil {
		return err
	}
	if checked.flops() != job.flops() {
		ours.CheckedAt = checked.size()
	}
	contenders := []*contender{{engine: Goblock, path: s.Kernels, turn: func() ([]float64, error) { return repeat(w.call, s.Turn) }}}
	if len(s.peers) > 0 {
		others, err := s.prepare(job, w.asCase(), w.answer())
		if err != nil {
			return err
		}
		contenders = append(contenders, others...)
	}
	w.pass.Training = job.Config.Training // only now, since dropout is random and cannot be checked
	runtime.GC()                          // so that no collection of the above runs during a turn

	for round := range s.Rounds {
		for i := range contenders {
			if err := contenders[(round+i)%len(contenders)].takeTurn(ctx); err != nil {
				return err
			}
		}
		s.Progress(1)
	}
	s.report.add(job, ours, contenders)
	return nil
}

// prepare hands the peers a case, and returns each path of theirs once its answer has proved to be want.
func (s *session) prepare(job Job, c *suite.Case, want tensorfile.Tensors) (contenders []*contender, err error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	if err := errors.Join(subprocess.WriteCase(dir, c), writePublished(dir, job.Config)); err != nil {
		return nil, err
	}
	export := sync.OnceValue(func() error { return s.exporter.Call("export", map[string]any{"folder": dir}, nil) })
	for _, p := range s.peers {
		paths, err := s.load(p, dir, export)
		if refusal, refused := errors.AsType[peer.Refusal](err); refused {
			s.report.cannotRun(p.Engine, refusal.Error())
		} else if err != nil {
			return nil, err
		}
		for _, path := range paths {
			if err := job.compareFile(filepath.Join(dir, path+".safetensors"), want, p.Engine+"'s "+path+" path"); err != nil {
				return nil, err
			}
			contenders = append(contenders, &contender{engine: p.Engine, path: path, turn: func() (seconds []float64, err error) {
				err = p.Call("time", map[string]any{"path": path, "seconds": s.Turn.Seconds()}, &seconds)
				return seconds, err
			}})
		}
	}
	return contenders, nil
}

func (j Job) compareFile(path string, want tensorfile.Tensors, engine string) error {
	file, err := tensorfile.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return j.compare(file.Tensors, want, engine, Goblock)
}

func (c *contender) takeTurn(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	seconds, err := c.turn()
	if err != nil {
		return err
	}
	// The first calls find the caches full of another engine's data, and their own workers asleep.
	warmUp := min(len(seconds)/4+1, len(seconds)-1)
	c.medians = append(c.medians, median(seconds[warmUp:]))
	return nil
}

func repeat(call func() error, turn time.Duration) (seconds []float64, err error) {
	for begin := time.Now(); err == nil && (seconds == nil || time.Since(begin) < turn); {
		start := time.Now()
		err = call()
		seconds = append(seconds, time.Since(start).Seconds())
	}
	return seconds, err
}

// allocated returns the bytes that a call allocates, which bounds the most that it holds at once.
func allocated(call func() error) (uint64, error) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	err := call()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc, err
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
