package lab

import (
	"bytes"
	"fmt"
	"image/color"
	"math"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// FigureFormats are what a Figure can be drawn as.
var FigureFormats = []string{"svg", "png"}

// Figure is panels side by side. A line is the median over the seeds, and the band around it their range.
type Figure []panel

type panel struct {
	title, x, y string
	logarithmic bool
	curves      []curve
}

// curve has a point for each of 0, 1, 2 and so on.
type curve struct {
	name   string
	points []Range
}

// Each curve differs from the others in both ways, for readers who cannot tell the colours apart.
var (
	colours = []color.NRGBA{{0, 114, 178, 255}, {0, 158, 115, 255}, {213, 94, 0, 255}, {150, 80, 170, 255}}
	dashes  = [][]vg.Length{nil, {6, 3}, {2, 2}, {7, 2, 2, 2}}
)

// Draw returns the figure as a file in one of FigureFormats.
func (f Figure) Draw(format string) ([]byte, error) {
	const panelWidth, height, margin = 13 * vg.Centimeter, 9.5 * vg.Centimeter, 3 * vg.Millimeter
	canvas, err := draw.NewFormattedCanvas(panelWidth*vg.Length(len(f)), height, format)
	if err != nil {
		return nil, err
	}
	whole := draw.New(canvas)
	whole.SetColor(color.White) // an SVG would be transparent, and unreadable on a dark page
	whole.Fill(whole.Path())
	tiles := draw.Tiles{Rows: 1, Cols: len(f), PadX: 2 * margin, PadLeft: margin, PadRight: margin, PadTop: margin, PadBottom: margin}
	for i, panel := range f {
		p, err := panel.plot()
		if err != nil {
			return nil, err
		}
		p.Draw(tiles.At(whole, i, 0))
	}
	var file bytes.Buffer
	_, err = canvas.WriteTo(&file)
	return file.Bytes(), err
}

func (n panel) plot() (*plot.Plot, error) {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = n.title, n.x, n.y
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{230}, color.Gray{230}
	p.Add(grid)
	for i, c := range n.curves {
		medians, outline := n.trace(c)
		if len(medians) == 0 {
			continue
		}
		band, err := plotter.NewPolygon(outline)
		if err != nil {
			return nil, err
		}
		line, err := plotter.NewLine(medians)
		if err != nil {
			return nil, err
		}
		tint := colours[i]
		tint.A = 45
		band.Color, band.Width = tint, 0
		line.Color, line.Width, line.Dashes = colours[i], 1.5, dashes[i]
		p.Add(band, line)
		p.Legend.Add(c.name, line)
	}
	p.X.Min, p.X.Max, p.Legend.Top = 0, float64(len(n.curves[0].points)), true
	p.X.Tick.Marker = wholeTicks("%g")
	if n.logarithmic {
		p.Y.Tick.Marker = wholeTicks("1e%g")
	} else {
		p.Y.Min = 0
	}
	p.Y.Max += 0.3 * (p.Y.Max - p.Y.Min) // room for the legend
	return p, nil
}

// trace returns a curve's line and the outline of its band, without the points that have no place on the axis.
func (n panel) trace(c curve) (medians, outline plotter.XYs) {
	const mostPoints = 300
	var tops plotter.XYs
	for x := 0; x < len(c.points); x += 1 + (len(c.points)-1)/mostPoints {
		r := c.points[x]
		if n.logarithmic {
			r = Range{math.Log10(r.Median), math.Log10(r.Min), math.Log10(r.Max)}
		}
		if plotter.CheckFloats(r.Min, r.Max) == nil {
			at := func(y float64) plotter.XY { return plotter.XY{X: float64(x), Y: y} }
			medians, outline, tops = append(medians, at(r.Median)), append(outline, at(r.Min)), append(tops, at(r.Max))
		}
	}
	slices.Reverse(tops)
	return medians, append(outline, tops...)
}

// wholeTicks marks up to eight round whole numbers.
func wholeTicks(label string) plot.TickerFunc {
	return func(low, high float64) (ticks []plot.Tick) {
		step := 1.0
		for i := 0; (high-low)/step > 8; i++ {
			step *= []float64{2, 2.5, 2}[i%3]
		}
		for value := math.Ceil(low/step) * step; value <= high; value += step {
			ticks = append(ticks, plot.Tick{Value: value, Label: fmt.Sprintf(label, value+0)})
		}
		return ticks
	}
}
