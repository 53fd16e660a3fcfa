package report

import (
	"fmt"
	"math"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

// errorByLayer shows where a quantised file loses its precision.
func errorByLayer(layers []conformance.LayerError, room room) section {
	const barWidth = 24
	t := &table{Columns: []column{{Title: "layer"}, {Title: "relative error", Number: true}, {}}}
	largest := 0.0
	for _, layer := range layers {
		if !math.IsInf(float64(layer.Error), 0) {
			largest = max(largest, float64(layer.Error))
		}
	}
	if room.detail {
		t.Columns = append(t.Columns, column{Title: "node"})
	}
	for _, layer := range layers {
		length := 0
		if share := float64(layer.Error) / largest; share > 0 {
			length = int(math.Ceil(min(share, 1) * barWidth))
		}
		row := []cell{{layer.Layer, plain}, {fmt.Sprintf("%.2f%%", 100*layer.Error), plain}, {strings.Repeat("█", length), warn}, {layer.Node, quiet}}
		t.Rows = append(t.Rows, row[:len(t.Columns)])
	}
	return section{Title: "Error by layer", Leads: true, Table: t}
}
