package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/torchparity/torchparity/tools/internal/table"
)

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
