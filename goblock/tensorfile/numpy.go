package tensorfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nlpodyssey/gopickle/types"

	"github.com/torchparity/torchparity/goblock/tensor"
)

const npyMagic = "\x93NUMPY"

var numpyDTypes = dtypesBy(func(facts dtypeFacts) string { return facts.numpy })

// npyField finds the three entries of the header, which is a Python dict literal.
var npyField = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`['"](descr|fortran_order|shape)['"]\s*:\s*(?:['"]([^'"]*)['"]|\(([^()]*)\)|(True|False|\[))`)
})

func readNpy(content *io.SectionReader) (*File, error) {
	t, err := readArray(&storage{data: content, size: content.Size()})
	return &File{Format: Npy, Tensors: Tensors{Unnamed: t}}, corrupted("the npy file", err)
}

func readNpz(a archive, names []string) (*File, error) {
	if len(names) > maxTensors {
		return nil, tooMany("the number of tensors", maxTensors)
	}
	file := &File{Format: Npz, Tensors: Tensors{}}
	for _, name := range names {
		s, err := a.storage(name)
		if !strings.HasSuffix(name, ".npy") {
			file.Tensors[name], err = &Tensor{DType: "other", incidental: true, unreadable: errors.New("it is a file in the archive, and no array")}, nil
		} else if err == nil {
			file.Tensors[strings.TrimSuffix(name, ".npy")], err = readArray(s)
		}
		if err != nil {
			return nil, corrupted(fmt.Sprintf("array %q", name), err)
		}
	}
	return file, nil
}

func readArray(s *storage) (*Tensor, error) {
	header, start, err := readNpyHeader(s)
	if err != nil {
		return nil, err
	}
	fields := map[string]string{}
	for _, match := range npyField().FindAllStringSubmatch(header, 3) {
		fields[match[1]] = match[2] + match[3] + match[4]
	}
	descr := fields["descr"]
	if len(fields) != 3 || descr == "" {
		return nil, errors.New("its header needs descr, fortran_order and shape")
	}
	shape, err := parseNpyShape(fields["shape"])
	if err != nil {
		return nil, err
	}
	dtype := numpyDTypes[strings.TrimLeft(descr, "<>|=")]
	if dtype == "" {
		return unreadableArray(descr, shape), nil
	}
	if need := start + int64(shape.Len())*int64(dtype.size()); need > s.size {
		return nil, truncated(need, s.size)
	} else if need < s.size {
		if startsWith(io.NewSectionReader(s.data, s.start+need, s.size-need), npyMagic) {
			return nil, fmt.Errorf("%w: another array follows the first, as numpy.save was called twice; use numpy.savez", errSeveral)
		}
		return nil, fmt.Errorf("%d bytes follow the array", s.size-need)
	}
	s.bigEndian = descr[0] == '>'
	return newView(s, dtype, start, shape, arrayStrides(shape, fields["fortran_order"] == "True"))
}

func startsWith(r io.Reader, mark string) bool {
	start := make([]byte, len(mark))
	return readFull(r, start) == nil && string(start) == mark
}

// readNpyHeader returns the header's text, and the offset of the data.
func readNpyHeader(s *storage) (header string, start int64, err error) {
	r := s.whole()
	next := func(n int64) []byte {
		if start += n; err == nil && start > s.size {
			err = truncated(start, s.size)
		}
		field := make([]byte, n, n+4)
		if err == nil {
			err = readFull(r, field)
		}
		return field
	}
	magic, version := next(int64(len(npyMagic))), next(2)[0]
	if err == nil && (string(magic) != npyMagic || version < 1 || version > 3) {
		return "", 0, errors.New("it does not start as npy versions 1 to 3 do")
	}
	lengthBytes := int64(4)
	if version == 1 {
		lengthBytes = 2
	}
	length := binary.LittleEndian.Uint32(next(lengthBytes)[:4])
	if length > maxNpyHeader {
		return "", 0, overLimit("the size of the npy header", uint64(length), maxNpyHeader)
	}
	header = string(next(int64(length)))
	return header, start, err
}

func parseNpyShape(text string) (tensor.Shape, error) {
	shape := tensor.Shape{}
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ' ' }) {
		size, err := strconv.Atoi(strings.TrimSuffix(field, "L")) // Python 2 wrote 3L
		if err != nil {
			return nil, fmt.Errorf("its shape (%.80s) is not a list of sizes", text)
		}
		shape = append(shape, size)
	}
	return shape, checkShape(shape)
}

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
