package tensorfile

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nlpodyssey/gopickle/types"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// pickledArray returns the NumPy array or number that a pickled value stands for, or nil.
func pickledArray(value any) (*Tensor, error) {
	switch value := value.(type) {
	case *types.Tuple:
		if isArrayState(value) {
			return arrayFromState(*value)
		}
	case *object:
		if !strings.HasPrefix(value.class, "numpy") {
			break
		}
		a := &arguments{rest: value.args}
		switch nameOf(value) {
		case "_frombuffer": // protocol 5
			data, dtype, shape, order := a.optional(), a.optional(), a.ints(), a.optional()
			t, err := newArray(data, dtype, shape, order == "F")
			if err == nil && order == "K" && len(a.rest) > 0 && t.unreadable == nil {
				return permuted(t, a.ints())
			}
			return t, err
		case "scalar":
			dtype, data := a.optional(), a.optional()
			if known, _ := pickledDType(dtype); known != "" { // a string or a date is passed over, as Python's own are
				return newArray(data, dtype, nil, false)
			}
		}
	}
	return nil, nil
}

// isArrayState knows an array by its state, (1, shape, dtype, is Fortran, data), which subclasses and JAX share.
func isArrayState(value any) bool {
	state := sequenceOf(value)
	return len(state) >= 5 && state[0] == 1 && nameOf(state[2]) == "dtype"
}

func arrayFromState(state []any) (*Tensor, error) {
	a := &arguments{rest: state[1:]}
	shape, dtype, fortran, data := a.ints(), a.optional(), next[bool](a), a.optional()
	switch {
	case a.bad:
		return nil, nil
	case len(a.rest) > 0:
		return &Tensor{DType: "other", Shape: shape, unreadable: errors.New("it is a masked array; save its data and its mask")}, checkShape(shape)
	}
	return newArray(data, dtype, shape, fortran)
}

// pickledDType returns a numpy.dtype as ours, if we have it, and as an npy header would spell it.
func pickledDType(value any) (dtype DType, descr string) {
	o, _ := value.(*object)
	if o == nil || len(o.args) == 0 {
		return "", ""
	}
	order := ""
	if state := sequenceOf(o.state); len(state) > 1 {
		order, _ = state[1].(string)
	}
	if name := nameOf(o.args[0]); name != "" { // a class from ml_dtypes, such as bfloat16, which has PyTorch's name
		if DType(name).IsFloat() {
			dtype = DType(name)
		}
		return dtype, order + name
	}
	code, _ := o.args[0].(string)
	return numpyDTypes[code], order + code
}

func newArray(data, pickledType any, shape tensor.Shape, fortran bool) (*Tensor, error) {
	if err := checkShape(shape); err != nil {
		return nil, err
	}
	dtype, descr := pickledDType(pickledType)
	if dtype == "" {
		return unreadableArray(descr, shape), nil
	}
	s := bytesIn(data)
	if s == nil || s.size != int64(shape.Len())*int64(dtype.size()) {
		return nil, fmt.Errorf("a NumPy array of shape %v does not have that much data", shape)
	}
	s.bigEndian = strings.HasPrefix(descr, ">")
	return newView(s, dtype, 0, append(tensor.Shape{}, shape...), arrayStrides(shape, fortran))
}

func unreadableArray(descr string, shape tensor.Shape) *Tensor {
	kind := "NumPy's " + strings.Replace(descr, "[", "structured", 1)
	return &Tensor{DType: "other", Shape: shape, unreadable: fmt.Errorf("its dtype is %.40s, which no PyTorch tensor has", kind)}
}

func arrayStrides(shape tensor.Shape, fortran bool) []int {
	if !fortran {
		return rowMajorStrides(shape)
	}
	reversed := slices.Clone(shape)
	slices.Reverse(reversed)
	strides := rowMajorStrides(reversed)
	slices.Reverse(strides)
	return strides
}

// permuted reorders the axes of a row-major tensor, as numpy.transpose does.
func permuted(t *Tensor, axes []int) (*Tensor, error) {
	if len(axes) != len(t.Shape) {
		return nil, errBadArguments
	}
	dense, shape, strides := rowMajorStrides(t.Shape), tensor.Shape{}, []int{}
	for i, axis := range axes {
		if axis < 0 || axis >= len(axes) || slices.Contains(axes[:i], axis) {
			return nil, errBadArguments
		}
		shape, strides = append(shape, t.Shape[axis]), append(strides, dense[axis])
	}
	return newView(t.storage, t.DType, 0, shape, strides)
}
