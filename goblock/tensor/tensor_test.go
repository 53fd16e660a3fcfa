package tensor_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/goblock/tensor"
)

func Example() {
	x := tensor.Of([]float32{1, 2, 3, 4, 5, 6}, 2, 3)
	fmt.Println(x.Shape, x.Shape.Index(5), tensor.Convert[float64](x).Data)
	// Output: [2, 3] [1 2] [1 2 3 4 5 6]
}

func TestValidate(t *testing.T) {
	assert.NoError(t, tensor.Of([]bool{true}).Validate())
	assert.NoError(t, tensor.New[int64](0, 4).Validate())
	assert.ErrorContains(t, tensor.Of([]bool{true}, 2).Validate(), "needs 2 values, and the data has 1")
	assert.ErrorContains(t, tensor.Of([]bool{true}, -1, -1).Validate(), "negative size")
	assert.Error(t, tensor.Of([]bool{}, 1<<16, 1<<16, 1<<16, 1<<16).Validate(), "the count wraps round to 0")
}
