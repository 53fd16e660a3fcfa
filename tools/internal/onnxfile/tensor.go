package onnxfile

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

const maxAxes, maxElements = 64, 1 << 40

// elementType says how a TensorProto.DataType is stored.
type elementType struct {
	dtype tensorfile.DType
	// list is the field that holds the values when they are not raw bytes.
	list protowire.Number
	// packedBits is set for integers that are narrower than a byte. They are read as bytes.
	packedBits int
}

// The lists of a TensorProto.
const (
	floatList, int32List, stringList, int64List, doubleList, uint64List = 4, 5, 6, 7, 10, 11
)

var elementTypes = map[uint64]elementType{
	1: {dtype: tensorfile.Float32, list: floatList}, 11: {dtype: tensorfile.Float64, list: doubleList},
	10: {dtype: tensorfile.Float16, list: int32List}, 16: {dtype: tensorfile.BFloat16, list: int32List},
	2: {dtype: tensorfile.Uint8, list: int32List}, 3: {dtype: tensorfile.Int8, list: int32List},
	4: {dtype: tensorfile.Uint16, list: int32List}, 5: {dtype: tensorfile.Int16, list: int32List},
	12: {dtype: tensorfile.Uint32, list: uint64List}, 6: {dtype: tensorfile.Int32, list: int32List},
	13: {dtype: tensorfile.Uint64, list: uint64List}, 7: {dtype: tensorfile.Int64, list: int64List},
	9: {dtype: tensorfile.Bool, list: int32List}, 8: {dtype: "string", list: stringList},
	14: {dtype: "complex64", list: floatList}, 15: {dtype: "complex128", list: doubleList},
	17: {dtype: "float8_e4m3fn", list: int32List}, 18: {dtype: "float8_e4m3fnuz", list: int32List},
	19: {dtype: "float8_e5m2", list: int32List}, 20: {dtype: "float8_e5m2fnuz", list: int32List},
	24: {dtype: "float8_e8m0fnu", list: int32List}, 23: {dtype: "float4", list: int32List},
	21: {tensorfile.Uint8, int32List, 4}, 22: {tensorfile.Int8, int32List, 4},
	25: {tensorfile.Uint8, int32List, 2}, 26: {tensorfile.Int8, int32List, 2},
}

// storedTensor is a TensorProto, or the numbers of a Constant node.
type storedTensor struct {
	elementType
	code     uint64
	shape    tensor.Shape
	message  field // which has the list
	raw      *span
	external map[string]string
}

// tensor adds a TensorProto. One that is in a node goes by the name given, and any other by its own.
func (r *reader) tensor(message field, name string, inNode bool) {
	t := storedTensor{message: message, shape: tensor.Shape{}}
	entries, isExternal, elements := map[string]string{}, false, uint64(1)
	for f := range r.message(message) {
		switch f.number {
		case 1:
			for size := range r.varints(f.span) {
				if len(t.shape) == maxAxes || size > maxElements/elements {
					r.fail(errors.New("a tensor's shape is too large: it is corrupted"))
				}
				t.shape, elements = append(t.shape, int(size)), elements*max(size, 1)
			}
		case 2:
			t.code, t.elementType = f.value, elementTypes[f.value]
		case 8:
			name = cmp.Or(name, r.string(f))
		case 9:
			t.raw = &f.span
		case 13:
			if key, value := r.entry(f); key == "location" || key == "offset" || key == "length" {
				entries[key] = r.string(value)
			}
		case 14:
			isExternal = f.value == 1
		}
	}
	if isExternal {
		t.external = entries
	}
	r.add(name, t, inNode)
}

// sparse adds a SparseTensorProto as it is stored: its values, and their places.
func (r *reader) sparse(message field, name string) {
	for _, own := range r.within(message, 1, 8) {
		name = cmp.Or(name, r.string(own))
	}
	for i, part := range []string{".values", ".indices"} {
		for _, f := range r.within(message, i+1) {
			r.tensor(f, name+part, false)
		}
	}
}

// plainConstant adds the value of a Constant node that gives numbers in place of a tensor.
func (r *reader) plainConstant(attribute field, kind, name string) {
	t, known := map[string]storedTensor{
		"value_float":  {elementType: elementType{dtype: tensorfile.Float32, list: 2}, shape: tensor.Shape{}},
		"value_int":    {elementType: elementType{dtype: tensorfile.Int64, list: 3}, shape: tensor.Shape{}},
		"value_floats": {elementType: elementType{dtype: tensorfile.Float32, list: 7}},
		"value_ints":   {elementType: elementType{dtype: tensorfile.Int64, list: 8}},
	}[kind]
	if !known {
		return
	}
	if t.message = attribute; t.shape == nil {
		t.shape = tensor.Shape{len(t.listed(&r.wire)) / (t.dtype.Bits() / 8)}
	}
	r.add(name, t, true)
}

func (r *reader) add(name string, t storedTensor, inNode bool) {
	if r.count(); r.err != nil {
		return
	}
	stored, err := r.describe(t)
	if err != nil {
		r.fail(fmt.Errorf("tensor %q: %w", name, err))
		return
	}
	for own := name; r.Tensors[name] != nil; {
		r.repeats[own]++
		name = own + "#" + strconv.Itoa(r.repeats[own]+1)
	}
	r.Tensors[name] = stored
	if indexing := t.dtype == tensorfile.Int64 || t.dtype == tensorfile.Bool; (inNode || isGenerated(name)) && (indexing || t.shape.Len() <= 1) {
		r.Constants[name] = true
	}
}

// bytes returns the size of the values as they are stored raw.
func (t storedTensor) bytes() int64 {
	return (int64(t.shape.Len())*int64(cmp.Or(t.packedBits, t.dtype.Bits())) + 7) / 8
}

// describe checks where a tensor's values are, and returns what reads them.
func (r *reader) describe(t storedTensor) (*tensorfile.Tensor, error) {
	if t.dtype.Bits() == 0 {
		what := cmp.Or(string(t.dtype), fmt.Sprint("data type ", t.code))
		return tensorfile.Unreadable(cmp.Or(t.dtype, "other"), t.shape, fmt.Errorf("ONNX's %s is not read", what)), nil
	}
	var raw *io.SectionReader
	switch {
	case t.external != nil:
		var err error
		if raw, err = r.externalData(t.external, t.bytes()); err != nil {
			return nil, err
		}
	case t.raw != nil:
		raw = io.NewSectionReader(r.data, t.raw.offset, t.raw.size)
	case int64(t.shape.Len()) > 4*t.message.size+1: // a list takes a byte for four values at the least
		return nil, fmt.Errorf("it has too few values for shape %v", t.shape)
	}
	if raw != nil && raw.Size() != t.bytes() {
		return nil, fmt.Errorf("it has %d bytes, and %s of shape %v needs %d", raw.Size(), t.dtype, t.shape, t.bytes())
	}
	if raw != nil && t.packedBits == 0 {
		return tensorfile.Stored(t.dtype, t.shape, raw), nil
	}
	file, size := r.data, r.size
	return tensorfile.Encoded(t.dtype, t.shape, func() ([]byte, error) {
		if raw != nil {
			data := make([]byte, raw.Size())
			_, err := io.ReadFull(io.NewSectionReader(raw, 0, raw.Size()), data)
			return t.unpack(data), err
		}
		w := &wire{file: file, size: size}
		data := t.listed(w)
		if w.err != nil || int64(len(data)) != t.bytes() {
			return nil, cmp.Or(w.err, fmt.Errorf("its list of values does not fit shape %v", t.shape))
		}
		return t.unpack(data), nil
	}), nil
}

// listed returns the values of the tensor's list, as they would be stored raw.
func (t storedTensor) listed(w *wire) (data []byte) {
	width := t.dtype.Bits() / 8
	isFixed := t.dtype == tensorfile.Float32 || t.dtype == tensorfile.Float64 || t.dtype == "complex64" || t.dtype == "complex128"
	for f := range w.message(t.message) {
		switch {
		case f.number != t.list:
		case isFixed:
			for done := int64(0); done < f.size; done += windowBytes {
				data = append(data, w.peek(span{f.offset + done, min(windowBytes, f.size-done)})...)
			}
		default:
			for value := range w.varints(f.span) {
				data = binary.LittleEndian.AppendUint64(data, value)[:len(data)+width]
			}
		}
	}
	if len(data) == 0 && t.list < floatList { // a Constant's 0 may be left out
		return make([]byte, width)
	}
	return data
}

// unpack widens integers of a few bits, of which the first is in a byte's low bits.
func (t storedTensor) unpack(data []byte) []byte {
	if t.packedBits == 0 {
		return data
	}
	wide, spare := make([]byte, t.shape.Len()), 8-t.packedBits
	for i := range wide {
		bit := i * t.packedBits
		if wide[i] = data[bit/8] >> (bit % 8) << spare; t.dtype == tensorfile.Int8 {
			wide[i] = byte(int8(wide[i]) >> spare)
		} else {
			wide[i] >>= spare
		}
	}
	return wide
}

// externalData returns a tensor's part of a file beside the model.
func (r *reader) externalData(entries map[string]string, needed int64) (*io.SectionReader, error) {
	location := entries["location"]
	if r.External[location] == "" {
		path, size, err := beside(r.Paths[0], location)
		if err != nil {
			return nil, err
		}
		if r.External[location], r.sizes[location] = path, size; !slices.Contains(r.Paths, path) {
			r.Paths = append(r.Paths, path)
		}
	}
	offset, errOffset := strconv.ParseUint(cmp.Or(entries["offset"], "0"), 10, 62)
	length, errLength := strconv.ParseUint(cmp.Or(entries["length"], strconv.FormatInt(needed, 10)), 10, 62)
	if errOffset != nil || errLength != nil {
		return nil, fmt.Errorf("its place in %s is no offset and length: the model is corrupted", location)
	}
	if end := int64(offset + length); end > r.sizes[location] {
		return nil, fmt.Errorf("its data file %s is truncated: it has %d bytes, and needs at least %d", location, r.sizes[location], end)
	}
	return io.NewSectionReader(reopened(r.External[location]), int64(offset), int64(length)), nil
}

// beside finds a data file, which must be in the model's folder. It may be a link only to a file in that folder or,
// if the model is a link too, in the folder of what the model links to. That is how Hugging Face's cache keeps them.
func beside(model, location string) (path string, size int64, err error) {
	if !filepath.IsLocal(location) {
		return "", 0, fmt.Errorf("its data is at %q, which is not in the model's folder, so it is not read", location)
	}
	path = filepath.Join(filepath.Dir(model), location)
	target, err := resolve(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", 0, fmt.Errorf("its data file %s is missing: it must be copied along with the model", path)
	}
	folder, errFolder := resolve(filepath.Dir(model))
	original, errOriginal := resolve(model)
	if err := cmp.Or(err, errFolder, errOriginal); err != nil {
		return "", 0, err
	}
	holds := func(folder string) bool {
		relative, err := filepath.Rel(folder, target)
		return err == nil && filepath.IsLocal(relative)
	}
	if !holds(folder) && !holds(filepath.Dir(original)) {
		return "", 0, fmt.Errorf("its data file %s is a link that leaves the model's folder, so it is not read", path)
	}
	if size, err = regularSize(path); err != nil {
		return "", 0, fmt.Errorf("its data file %s: %w", path, err)
	}
	return path, size, nil
}

func resolve(path string) (string, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(absolute)
}

// regularSize refuses a pipe or a device, which could block a read for ever.
func regularSize(path string) (int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	if !info.Mode().IsRegular() {
		return 0, errors.New("it is not a regular file")
	}
	return info.Size(), nil
}

// checkExpansion refuses a model whose tensors all point at the same data, and would fill a disk if written out.
func (r *reader) checkExpansion() {
	const least, most = 4 << 30, 1000
	stored, written := float64(r.size), 0.0
	for _, size := range r.sizes {
		stored = max(stored, float64(size))
	}
	for _, t := range r.Tensors {
		written += float64(t.Bytes())
	}
	if written > max(least, most*stored) {
		r.fail(fmt.Errorf("its tensors hold more than %d times what its files do", most))
	}
}

// reopened is a file that is opened for each read, so that a model needs no closing.
type reopened string

func (path reopened) ReadAt(p []byte, offset int64) (int, error) {
	file, err := os.Open(string(path))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.ReadAt(p, offset)
}
