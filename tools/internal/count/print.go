package count

import (
	"fmt"
	"io"
	"math"

	"github.com/dustin/go-humanize"

	"github.com/torchparity/torchparity/tools/internal/table"
)

// Print writes the parameters, the MACs and the memory, one below the other.
func (c *Counts) Print(w io.Writer) {
	rows := section("Parameters", c.Parameters, c.ParameterParts)
	if c.ActiveParameters != c.Parameters {
		rows = append(rows, []string{"  one token meets", humanize.Comma(c.ActiveParameters), share(float64(c.ActiveParameters) / float64(c.Parameters))})
	}
	if c.SavedByTying > 0 {
		rows = append(rows, []string{"  (tying the head saves)", humanize.Comma(c.SavedByTying), ""})
	}
	blank := []string{"", "", ""}
	rows = append(append(rows, blank), section("MACs per token, seq "+humanize.Comma(int64(c.Seq)), c.MACsPerToken, c.MACParts)...)
	rows = append(rows, blank, []string{fmt.Sprintf("Memory, batch %d, float%d", c.Batch, 8*c.ValueBytes), "", ""},
		memory("weights", c.Memory.Weights),
		memory("activations", c.Memory.Activations),
		memory("attention weights", c.Memory.AttentionWeights),
		memory("KV cache", c.Memory.KVCache),
		memory("gradients", c.Memory.Gradients),
		memory("Adam's moments", c.Memory.Adam))
	fmt.Fprint(w, table.Text(rows))
	for _, note := range c.Notes {
		fmt.Fprintf(w, "\n%s\n", note)
	}
}

func section(title string, total int64, parts []Part) [][]string {
	rows := [][]string{{title, humanize.Comma(total), ""}}
	for _, part := range parts {
		rows = append(rows, []string{"  " + part.Name, humanize.Comma(part.Count), share(part.Share)})
	}
	return rows
}

func share(fraction float64) string { return fmt.Sprintf("%.1f%%", 100*fraction) }

func memory(name string, bytes float64) []string {
	size := "unknown"
	if !math.IsNaN(bytes) {
		value, prefix := humanize.ComputeSI(bytes)
		size = fmt.Sprintf("%.1f %sB", value, prefix)
	}
	return []string{"  " + name, size, ""}
}
