package bench

import (
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/table"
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

// Print writes the report as a table, with one row for each shape.
func (r *Report) Print(w io.Writer) {
	fmt.Fprintln(w, r.title())
	fmt.Fprintf(w, "%s, %s, %s kernels", r.CPU, english.Plural(r.Threads, "thread", ""), r.Kernels)
	if r.PeakGFLOPS > 0 {
		fmt.Fprintf(w, ", FMA peak %.0f GFLOP/s", r.PeakGFLOPS)
	}
	if r.BandwidthGBs > 0 {
		fmt.Fprintf(w, ", memory bandwidth %.1f GB/s", r.BandwidthGBs)
	}
	fmt.Fprintln(w)
	for _, mean := range r.Means[1:] {
		fmt.Fprintln(w, mean.Engine, r.Versions[mean.Engine])
	}
	fmt.Fprint(w, "\n", table.Text(r.rows()))
	fmt.Fprintf(w, "\nTimes are medians of %s.", english.Plural(r.Rounds, "round", ""))
	if len(r.Means) > 1 {
		fmt.Fprint(w, " A ratio is the peer's time, on its fastest path, over goblock's.")
	}
	fmt.Fprintln(w)
	if r.Unsteady {
		fmt.Fprintln(w, "Some times were unsteady, as on a busy machine; --json has the range of each.")
	}
	for _, result := range r.Results {
		if result.CheckedAt != "" {
			fmt.Fprintf(w, "The shape %v was compared with the portable kernels at %s.\n", result.Shape, result.CheckedAt)
		}
	}
	for _, u := range r.Unavailable {
		fmt.Fprintf(w, "%s cannot run this: %s\n", u.Engine, u.Reason)
	}
}

func (r *Report) title() string {
	c := r.Config
	words := []string{c.DType + " " + c.Layer, "post-norm", c.Activation}
	if c.NormFirst {
		words[1] = "pre-norm"
	}
	for _, feature := range []struct {
		present bool
		words   string
	}{
		{!c.IsLayer(), english.Plural(c.NumLayers, "layer", "")},
		{c.IsModel(), "vocabulary of " + humanize.Comma(int64(c.VocabSize))},
		{c.Causal, "causal"},
		{r.Padded, "padded"},
		{c.DropsOut(), "dropout"},
		{c.Gradients, "forward and backward"},
		{c.Generate > 0, "the prompt and " + english.Plural(c.Generate, "new token", "")},
	} {
		if feature.present {
			words = append(words, feature.words)
		}
	}
	return strings.Join(words, ", ")
}

func (r *Report) rows() [][]string {
	header := []string{"batch, seq, d_model, heads, ff", "goblock ms", "GFLOP/s", "of peak", "memory"}
	if r.BandwidthGBs > 0 {
		header[2], header[3] = "GB/s", "of bandwidth"
	}
	ownColumns := len(header)
	for _, mean := range r.Means[1:] {
		header = append(header, mean.Engine+" ms", "path", "ratio")
	}
	rows := [][]string{header}
	for _, result := range r.Results {
		if result.Engine == Goblock {
			rate, share := result.GFLOPS, result.PeakShare
			if r.BandwidthGBs > 0 {
				rate, share = result.GBs, result.BandwidthShare
			}
			row := []string{fmt.Sprint(result.Shape), figure(result.MedianMS), figure(rate), percent(share), humanize.Bytes(result.WorkingBytes)}
			rows = append(rows, append(row, slices.Repeat([]string{"-"}, len(header)-ownColumns)...))
			continue
		}
		column := ownColumns + 3*slices.IndexFunc(r.Means[1:], func(m Mean) bool { return m.Engine == result.Engine })
		copy(rows[len(rows)-1][column:], []string{figure(result.MedianMS), result.Path, times(result.Ratio)})
	}
	if r.Means[0].Shapes == 1 {
		return rows
	}

	means, lowest := []string{"geometric mean", figure(r.Means[0].MedianMS), "", "", ""}, []string{"lowest", "", "", "", ""}
	if r.BandwidthGBs == 0 {
		means[2], means[3] = figure(r.Means[0].GFLOPS), percent(r.Means[0].GFLOPS/r.PeakGFLOPS)
	}
	for _, mean := range r.Means[1:] {
		means, lowest = append(means, figure(mean.MedianMS), "", times(mean.Ratio)), append(lowest, "", "", times(mean.LowestRatio))
	}
	if rows = append(rows, means); len(r.Means) > 1 {
		rows = append(rows, lowest)
	}
	return rows
}

// figure shows at least three digits, and no exponent.
func figure(x float64) string {
	return strconv.FormatFloat(x, 'f', max(0, 2-int(math.Floor(math.Log10(x)))), 64)
}

func times(ratio float64) string { return fmt.Sprintf("%.2f×", ratio) }

// percent shows a share of a limit, which may not have been measured.
func percent(share float64) string {
	if share == 0 || math.IsInf(share, 0) {
		return "-"
	}
	return fmt.Sprintf("%.0f%%", 100*share)
}
