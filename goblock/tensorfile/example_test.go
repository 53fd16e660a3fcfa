package tensorfile_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"testing/fstest"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func ExampleOpen() {
	file, err := tensorfile.Open("testdata/saved/checkpoint.pt")
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()

	model := file.Tensors.Under("model")
	weight, err := tensorfile.Values[float32](model["weight"])
	fmt.Println(model.Names(), weight.Shape, err)
	// Output: [bias weight] [2, 3] <nil>
}

func ExampleSave() {
	folder, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)

	scale := tensorfile.From(tensor.Of([]float32{1, 0.5}, 2))
	err = tensorfile.Save(filepath.Join(folder, "model.safetensors"), tensorfile.Tensors{"scale": scale.As(tensorfile.BFloat16)})
	fmt.Println(err)
	// Output: <nil>
}

// Go has no bfloat16, so a tensor of them is given as little-endian bytes.
func ExampleEncoded() {
	t := tensorfile.Encoded(tensorfile.BFloat16, tensor.Shape{2}, func() ([]byte, error) {
		return []byte{0xc0, 0x3f, 0x00, 0xc0}, nil
	})
	values, err := tensorfile.Values[float32](t)
	fmt.Println(values.Data, err)
	// Output: [1.5 -2] <nil>
}

func ExampleByRows() {
	identity := tensorfile.ByRows(2, 3, func(row int, values []float64) { values[row] = 1 })
	values, err := tensorfile.Values[float32](identity.Transposed())
	fmt.Println(values.Shape, values.Data, err)
	// Output: [3, 2] [1 0 0 1 0 0] <nil>
}

func ExampleSnapshot() {
	cache := fstest.MapFS{"models--gpt2/refs/main": {Data: []byte("607a30d")}}
	fmt.Println(tensorfile.Snapshot(cache, "models--gpt2"))
	// Output: models--gpt2/snapshots/607a30d
}
