package bench

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
)

// Report holds the results, and all that is needed to read them.
type Report struct {
	CPU      string            `json:"cpu"`
	Kernels  string            `json:"kernels"`
	Threads  int               `json:"threads"`
	Rounds   int               `json:"rounds"`
	Versions map[string]string `json:"versions"`
	// Config is that of the first shape.
	Config suite.Config `json:"config"`
	Padded bool         `json:"padded"`

	// PeakGFLOPS is what multiply-adds alone reach, and BandwidthGBs what reading memory alone does.
	PeakGFLOPS   float64 `json:"peak_gflops,omitempty"`
	BandwidthGBs float64 `json:"bandwidth_gb_per_s,omitempty"`

	// Unsteady says that some engine's slowest round took over 1.5 times its fastest, or that one beat the peak.
	Unsteady bool `json:"unsteady"`

	// Results go shape by shape, with goblock first.
	Results     []Result      `json:"results"`
	Means       []Mean        `json:"geometric_means"`
	Unavailable []Unavailable `json:"unavailable"`
}

// Result is one engine at one shape, on its fastest path.
type Result struct {
	Engine string `json:"engine"`
	Shape
	// MedianMS is the median over the rounds of each round's median. MinMS and MaxMS are the range of those.
	MedianMS float64 `json:"median_ms"`
	MinMS    float64 `json:"min_ms"`
	MaxMS    float64 `json:"max_ms"`
	// Path is the fastest of Paths, which holds the median of each.
	Path  string             `json:"path"`
	Paths map[string]float64 `json:"paths_ms"`
	// Ratio is the time over goblock's.
	Ratio float64 `json:"ratio"`

	GFLOPS         float64 `json:"gflops"`
	PeakShare      float64 `json:"peak_share,omitempty"`
	GBs            float64 `json:"gb_per_s,omitempty"`
	BandwidthShare float64 `json:"bandwidth_share,omitempty"`

	// WorkingBytes is what goblock's first call allocated, beyond the weights and inputs.
	WorkingBytes uint64 `json:"working_bytes,omitempty"`
	// CheckedAt is set if goblock was compared with its portable kernels at a smaller size than was timed.
	CheckedAt string `json:"checked_at,omitempty"`
}

// Mean sums up one engine over the shapes that it ran.
type Mean struct {
	Engine      string  `json:"engine"`
	Shapes      int     `json:"shapes"`
	MedianMS    float64 `json:"median_ms"`
	GFLOPS      float64 `json:"gflops"`
	Ratio       float64 `json:"ratio"`
	LowestRatio float64 `json:"lowest_ratio"`
}

// Unavailable is a peer that could not run the configuration.
type Unavailable struct {
	Engine string `json:"engine"`
	Reason string `json:"reason"`
}

func newReport(first Job, o Options) *Report {
	return &Report{
		CPU: processor(), Kernels: o.Kernels, Threads: o.Threads, Rounds: o.Rounds,
		Versions: map[string]string{Goblock: runtime.Version()}, Config: first.Config, Padded: first.Padded,
	}
}

// processor gives the family and model too, since a virtual machine's name for it may be just the maker's.
// A CPUID library would know more systems, but would query the processor at the start of every command.
func processor() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	if m := regexp.MustCompile(`cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)`).FindSubmatch(info); m != nil {
		return fmt.Sprintf("%s (family %s, model %s)", m[3], m[1], m[2])
	}
	return runtime.GOOS + "/" + runtime.GOARCH
}

func (r *Report) cannotRun(engine, reason string) {
	if u := (Unavailable{engine, reason}); !slices.Contains(r.Unavailable, u) {
		r.Unavailable = append(r.Unavailable, u)
	}
}

// add records one job. The contenders of an engine stand together, and goblock's is the first.
func (r *Report) add(job Job, ours Result, contenders []*contender) {
	results := []Result{ours}
	for _, c := range contenders {
		if c.engine != results[len(results)-1].Engine {
			results = append(results, Result{Engine: c.engine, Shape: ours.Shape})
		}
		result, ms := &results[len(results)-1], 1e3*median(c.medians)
		if result.Paths == nil {
			result.Paths = map[string]float64{}
		}
		if result.Paths[c.path] = ms; result.Path == "" || ms < result.MedianMS {
			result.Path, result.MedianMS, result.MinMS, result.MaxMS = c.path, ms, 1e3*slices.Min(c.medians), 1e3*slices.Max(c.medians)
		}
	}
	for _, result := range results {
		result.Ratio, result.GFLOPS = result.MedianMS/results[0].MedianMS, job.flops()/result.MedianMS/1e6
		if job.Config.Generate > 0 {
			result.GBs = job.bytesRead() / result.MedianMS / 1e6
		}
		r.Results = append(r.Results, result)
	}
}

func (r *Report) summarise() {
	byEngine := map[string][]Result{}
	for i, result := range r.Results {
		if r.PeakGFLOPS > 0 {
			r.Results[i].PeakShare = result.GFLOPS / r.PeakGFLOPS
		}
		if r.BandwidthGBs > 0 {
			r.Results[i].BandwidthShare = result.GBs / r.BandwidthGBs
		}
		r.Unsteady = r.Unsteady || result.MaxMS > 1.5*result.MinMS || r.Results[i].PeakShare > 1
		if byEngine[result.Engine] == nil {
			r.Means = append(r.Means, Mean{Engine: result.Engine})
		}
		byEngine[result.Engine] = append(byEngine[result.Engine], result)
	}
	for i := range r.Means {
		mean := &r.Means[i]
		results := byEngine[mean.Engine]
		mean.Shapes, mean.MedianMS, mean.GFLOPS, mean.Ratio, mean.LowestRatio = len(results), 1, 1, 1, math.Inf(1)
		for _, result := range results {
			root := 1 / float64(len(results))
			mean.MedianMS *= math.Pow(result.MedianMS, root)
			mean.GFLOPS *= math.Pow(result.GFLOPS, root)
			mean.Ratio *= math.Pow(result.Ratio, root)
			mean.LowestRatio = min(mean.LowestRatio, result.Ratio)
		}
	}
}

// size describes a job's input.
func (j Job) size() string {
	size := fmt.Sprintf("batch=%d,seq=%d", j.Batch, j.Seq)
	if j.Config.Generate > 0 {
		size += fmt.Sprintf(",generate=%d", j.Config.Generate)
	}
	return size
}
