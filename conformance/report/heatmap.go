package report

import (
	"bytes"
	"encoding/base64"
	"html/template"
	"image"
	"image/color"
	"image/png"
	"math"

	"github.com/torchparity/torchparity/conformance"
)

// The ends of the scale, and the colour of NaN, as the legend in page.css has them.
var (
	mildest    = color.NRGBA{R: 254, G: 222, B: 170, A: 255}
	severest   = color.NRGBA{R: 190, G: 18, B: 60, A: 255}
	notANumber = color.NRGBA{R: 124, G: 58, B: 237, A: 255}
)

// A heatMap draws a tensor's errors, one pixel to a cell. Cells within the threshold are left clear.
type heatMap struct {
	*conformance.ErrorMap
	Stage     string
	Image     template.URL
	Low, High string // empty if no error is a number
	HasNaN    bool
}

func heatMapOf(d *conformance.Divergence) (*heatMap, error) {
	if d == nil || d.Map == nil || len(d.Map.Cells) == 0 {
		return nil, nil
	}
	h, threshold, high := &heatMap{ErrorMap: d.Map, Stage: d.Stage}, float64(d.Threshold), 0.0
	for _, row := range h.Cells {
		for _, diff := range row {
			if math.IsInf(diff, 1) {
				h.HasNaN = true
			} else {
				high = max(high, diff)
			}
		}
	}
	if high > threshold {
		h.Low, h.High = size(threshold), size(high)
	}

	picture := image.NewNRGBA(image.Rect(0, 0, len(h.Cells[0]), len(h.Cells)))
	for y, row := range h.Cells {
		for x, diff := range row {
			switch {
			case math.IsInf(diff, 1):
				picture.SetNRGBA(x, y, notANumber)
			case diff > threshold:
				picture.SetNRGBA(x, y, heat(diff/high))
			}
		}
	}
	var encoded bytes.Buffer
	err := png.Encode(&encoded, picture)
	h.Image = template.URL("data:image/png;base64," + base64.StdEncoding.EncodeToString(encoded.Bytes()))
	return h, err
}

// heat returns the colour at a share of the scale, from 0 to 1.
func heat(share float64) color.NRGBA {
	mix := func(from, to uint8) uint8 { return uint8(float64(from) + share*(float64(to)-float64(from))) }
	return color.NRGBA{mix(mildest.R, severest.R), mix(mildest.G, severest.G), mix(mildest.B, severest.B), 255}
}
