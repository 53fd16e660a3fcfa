package tensorfile

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Quantised and sparse tensors are read as the plain tensors that they stand for: what dequantize() and to_dense() return.

var quantizedAs = map[DType]DType{"qint8": Int8, "quint8": Uint8, "qint32": Int32}

func rebuildQuantized(a *arguments) (*Tensor, error) {
	integers, err := rebuildView(a)("")
	if err != nil {
		return nil, err
	}
	params := &arguments{rest: sequenceOf(a.optional())}
	scheme, scales, zeros := nameOf(params.optional()), params.optional(), params.optional()
	axis, perChannel := params.optional().(int)
	if quantizedAs[integers.DType] == "" || scheme != "per_tensor_affine" && scheme != "per_channel_affine" {
		integers.unreadable = fmt.Errorf("it is quantised as %s, %s, which is not read", integers.DType, scheme)
		return integers, nil
	}
	channels, run := 1, 1 // run is how many elements in a row share a channel
	if perChannel {
		if axis < 0 || axis >= len(integers.Shape) {
			return nil, errBadArguments
		}
		channels, run = integers.Shape[axis], integers.Shape[axis+1:].Len()
	}
	integers.DType = quantizedAs[integers.DType]
	return &Tensor{DType: Float32, Shape: integers.Shape, unreadable: integers.unreadable, compute: func() ([]byte, error) {
		values, err := Values[float32](integers)
		scale, scaleErr := perChannelValues(scales, channels)
		zero, zeroErr := perChannelValues(zeros, channels)
		if err := cmp.Or(err, scaleErr, zeroErr); err != nil {
			return nil, err
		}
		for i, q := range values.Data {
			if channel := i / run % channels; perChannel {
				values.Data[i] = float32((float64(q) - zero[channel]) * scale[channel])
			} else {
				values.Data[i] = (q - float32(zero[0])) * float32(scale[0])
			}
		}
		return bytesOf(values.Data), nil
	}}, nil
}

func perChannelValues(value any, channels int) ([]float64, error) {
	var values tensor.Tensor[float64]
	var err error
	switch value := value.(type) {
	case float64:
		values.Data = []float64{value}
	case int:
		values.Data = []float64{float64(value)}
	case pickledTensor:
		if value.storage != nil && value.DType.size() >= 4 {
			values, err = Values[float64](value.Tensor)
		}
	}
	if err == nil && len(values.Data) != channels {
		err = errors.New("it does not have a scale and a zero point for each channel")
	}
	return values.Data, err
}

// sparse is a tensor in the COO, CSR or CSC layout.
type sparse struct {
	layout          string
	shape           tensor.Shape
	starts, indices *Tensor // COO has no starts
	values          *Tensor
}

func rebuildSparse(a *arguments) (*Tensor, error) {
	var s sparse
	if layout := next[*object](a); layout != nil && len(layout.args) == 1 {
		s.layout, _ = layout.args[0].(string)
	}
	parts := &arguments{rest: sequenceOf(a.optional())}
	if s.layout != "torch.sparse_coo" {
		s.starts = next[pickledTensor](parts).Tensor
	}
	s.indices, s.values, s.shape = next[pickledTensor](parts).Tensor, next[pickledTensor](parts).Tensor, parts.ints()
	if parts.bad || s.indices.DType.size() < 4 || s.starts != nil && s.starts.DType.size() < 4 {
		return nil, errBadArguments
	}
	if err := checkShape(s.shape); err != nil {
		return nil, err
	}
	t := &Tensor{DType: s.values.DType, Shape: s.shape, compute: s.dense}
	matrix := len(s.shape) == 2 && (s.layout == "torch.sparse_csr" || s.layout == "torch.sparse_csc")
	if s.values.storage == nil || s.indices.storage == nil || s.starts != nil && (!matrix || s.starts.storage == nil) {
		t.unreadable = fmt.Errorf("it is a %d-D %s tensor, which is not read; save its to_dense()", len(s.shape), s.layout)
	} else {
		t.unreadable = cmp.Or(s.values.unreadable, checkExpansion("a sparse tensor", t.Bytes(), s.values.storage.size))
	}
	return t, nil
}

var errSparseIndices = errors.New("the file is corrupted: the indices of a sparse tensor do not fit it")

func (s sparse) dense() ([]byte, error) {
	coordinates, err := s.coordinates()
	if err != nil {
		return nil, err
	}
	sparseAxes, count := len(coordinates), s.indices.Shape[len(s.indices.Shape)-1]
	width := s.shape[sparseAxes:].Len() * s.values.DType.size() // a hybrid tensor's values are themselves dense
	if width == 0 || s.values.Bytes()%int64(width) != 0 || s.values.Bytes()/int64(width) != int64(count) {
		return nil, errSparseIndices
	}
	r, err := s.values.Reader()
	if err != nil {
		return nil, err
	}
	data := make([]byte, s.shape[:sparseAxes].Len()*width)
	value := make([]byte, width)
	seen := make([]bool, len(data)/width)
	for i := range count {
		position := 0
		for axis, along := range coordinates {
			if along[i] < 0 || along[i] >= int64(s.shape[axis]) {
				return nil, errSparseIndices
			}
			position = position*s.shape[axis] + int(along[i])
		}
		if err := readFull(r, value); err != nil {
			return nil, err
		}
		if !seen[position] {
			copy(data[position*width:], value)
		} else if err := accumulate(data[position*width:], value, s.values.DType); err != nil {
			return nil, err
		}
		seen[position] = true
	}
	return data, nil
}

// accumulate adds a value whose index is repeated, as it may be in a tensor that is not coalesced.
func accumulate(sum, value []byte, dtype DType) error {
	switch dtype {
	case Float32:
		addTo(viewAs[float32](sum), viewAs[float32](value))
	case Float64:
		addTo(viewAs[float64](sum), viewAs[float64](value))
	case Int64:
		addTo(viewAs[int64](sum), viewAs[int64](value))
	default:
		return fmt.Errorf("it is a sparse %s tensor with repeated indices; coalesce() it before saving", dtype)
	}
	return nil
}

func addTo[T number](sum, values []T) {
	for i, value := range values {
		sum[i] += value
	}
}

// coordinates returns, for each sparse axis, every value's index along it.
func (s sparse) coordinates() ([][]int64, error) {
	indices, err := Values[int64](s.indices)
	if err != nil {
		return nil, err
	}
	if s.starts != nil && len(indices.Shape) != 1 {
		return nil, errSparseIndices
	}
	if s.starts == nil {
		if len(indices.Shape) != 2 || indices.Shape[0] > len(s.shape) {
			return nil, errSparseIndices
		}
		coordinates := make([][]int64, indices.Shape[0])
		for axis := range coordinates {
			coordinates[axis] = indices.Data[axis*indices.Shape[1]:][:indices.Shape[1]]
		}
		return coordinates, nil
	}
	starts, err := Values[int64](s.starts)
	if err != nil {
		return nil, err
	}
	lines := make([]int64, 0, len(indices.Data))
	for next, start := range starts.Data {
		for int64(len(lines)) < start && len(lines) < cap(lines) {
			lines = append(lines, int64(next-1))
		}
	}
	if len(lines) != len(indices.Data) {
		return nil, errSparseIndices
	}
	if s.layout == "torch.sparse_csc" {
		return [][]int64{indices.Data, lines}, nil
	}
	return [][]int64{lines, indices.Data}, nil
}
