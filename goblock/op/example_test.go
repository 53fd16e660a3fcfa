package op_test

import (
	"fmt"
	"log"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// A linear map with ReLU, and the gradients of the sum of its outputs.
func Example() {
	p, err := op.NewPass[float64](op.Options{})
	if err != nil {
		log.Fatal(err)
	}
	p.Record = true
	w := op.NewParam(tensor.Of([]float64{1, 2, -3, -4}, 2, 2))
	x := p.Input("x", op.Layout{Batch: 1, Length: 1}, []float64{5, 6})
	y := p.Activated("product", x, w, nil, op.ReLU)
	p.Backward(y, []float64{1, 1})
	fmt.Println(y.Data, p.Gradient(w).Data, p.InputGradient("x").Data)
	// Output: [17 0] [5 6 0 0] [1 2]
}
