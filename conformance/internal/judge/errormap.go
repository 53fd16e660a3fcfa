package judge

import (
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// maxMapSide bounds an ErrorMap's rows and columns.
const maxMapSide = 64

// mapErrors pools the differences between two tensors of one shape, which must not be empty.
func mapErrors(config suite.Config, want suite.Expected, got tensor.Tensor[float64]) *ErrorMap {
	m, place := layOut(config, want.Name, got.Shape)
	rows, columns := min(m.Rows, maxMapSide), min(m.Columns, maxMapSide)
	m.Cells = slices.Collect(slices.Chunk(make([]float64, rows*columns), columns))
	for offset, value := range got.Data {
		diff := math.Abs(value - want.Value.Data[offset])
		if math.IsNaN(diff) {
			diff = math.Inf(1)
		}
		row, column := place(offset)
		cell := &m.Cells[row*rows/m.Rows][column*columns/m.Columns]
		*cell = max(*cell, diff)
	}
	return m
}

// layOut chooses a map's axes, and returns the function that places an element on them.
func layOut(config suite.Config, name string, shape tensor.Shape) (*ErrorMap, func(offset int) (row, column int)) {
	m := &ErrorMap{RowAxis: "position", ColumnAxis: "feature", Rows: 1, Columns: 1}
	if len(shape) > 0 {
		m.Columns = shape[len(shape)-1]
	}
	if len(shape) > 1 {
		m.Rows = shape[len(shape)-2]
	}
	switch {
	case len(shape) == 4 && strings.HasSuffix(name, ".weights"):
		m.RowAxis, m.ColumnAxis = "query", "key"
	case len(shape) == 4: // (batch, heads, position, width), with the heads side by side
		heads, length, width := shape[1], shape[2], shape[3]
		m.Columns = heads * width
		return m, func(offset int) (int, int) {
			return offset / width % length, offset/(width*length)%heads*width + offset%width
		}
	case len(shape) == 3 && !config.BatchFirst && config.Layer != suite.Reference:
		m.Rows = shape[0]
		return m, func(offset int) (int, int) { return offset / (shape[1] * shape[2]), offset % shape[2] }
	case len(shape) != 3:
		m.RowAxis, m.ColumnAxis = "row", "column"
	}
	return m, func(offset int) (int, int) { return offset / m.Columns % m.Rows, offset % m.Columns }
}
