package op_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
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

// The matrix [1.5 -2], from the bytes of two bfloat16.
func ExampleReadHalves() {
	w, err := op.ReadHalves(bytes.NewReader([]byte{0xc0, 0x3f, 0x00, 0xc0}), op.BFloat16, 1, 2)
	if err != nil {
		log.Fatal(err)
	}
	p, err := op.NewPass[float32](op.Options{})
	if err != nil {
		log.Fatal(err)
	}
	x := p.Input("x", op.Layout{Batch: 1, Length: 1}, []float32{4, 1})
	fmt.Println(p.Linear(x, w, nil).Data)
	// Output: [4]
}

// A loader keeps a matrix in 16 bits only where that pays. Its values are the same either way.
func ExampleKeepsHalves() {
	stored := tensorfile.From(tensor.Of([]float32{1.5, -2}, 1, 2)).As(tensorfile.Float16)
	load := func() (*op.Param[float32], error) {
		if op.KeepsHalves[float32]() {
			data, err := stored.Reader()
			if err != nil {
				return nil, err
			}
			return op.ReadHalves(data, op.Float16, 1, 2)
		}
		values, err := tensorfile.Values[float32](stored)
		if err != nil {
			return nil, err
		}
		return op.NewParam(values), nil
	}
	w, err := load()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(w.Tensor().Data)
	// Output: [1.5 -2]
}
