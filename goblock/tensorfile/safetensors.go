package tensorfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

const metadataKey = "__metadata__"

var safetensorsDTypes = dtypesBy(func(facts dtypeFacts) string { return facts.safetensors })

// headerEntry is one tensor in a safetensors header.
type headerEntry struct {
	DType   string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Offsets []int  `json:"data_offsets"`
}

func readSafetensors(r *io.SectionReader, headerBytes uint64) (*File, error) {
	if headerBytes > maxHeaderBytes {
		return nil, overLimit("the size of the safetensors header", headerBytes, maxHeaderBytes)
	}
	start := int64(binary.Size(headerBytes)) + int64(headerBytes)
	if start > r.Size() {
		return nil, truncated(start, r.Size())
	}
	header := make([]byte, headerBytes)
	if err := readAt(r, header, start-int64(headerBytes)); err != nil {
		return nil, err
	}
	file := &File{Format: Safetensors, Tensors: Tensors{}}
	if err := file.parseHeader(header, r, start); err != nil {
		return nil, corrupted("the safetensors header", err)
	}
	return file, checkTiling(file.Tensors, start, r.Size())
}

// parseHeader goes token by token: that is several times as fast as unmarshalling, and stops at the first bad entry.
func (f *File) parseHeader(header []byte, data io.ReaderAt, start int64) error {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(header), jsontext.AllowDuplicateNames(true))
	err := readMembers(decoder, func(key []byte) (err error) {
		name := string(key)
		var entry headerEntry
		switch {
		case len(f.Tensors) == maxTensors:
			return tooMany("the number of tensors", maxTensors)
		case f.Tensors[name] != nil:
			err = errors.New("the name is repeated")
		case name == metadataKey:
			var text jsontext.Value
			if text, err = decoder.ReadValue(); err == nil {
				err = json.Unmarshal(text, &f.Metadata)
			}
		default:
			if err = entry.read(decoder); err == nil {
				f.Tensors[name], err = entry.tensor(data, start)
			}
		}
		if err != nil {
			return fmt.Errorf("%.200q: %w", name, err)
		}
		return nil
	})
	if err == nil && len(bytes.TrimSpace(header[decoder.InputOffset():])) > 0 {
		return errors.New("only spaces may follow its JSON")
	}
	return err
}

func (e *headerEntry) read(decoder *jsontext.Decoder) error {
	return readMembers(decoder, func(key []byte) (err error) {
		switch string(key) {
		case "dtype":
			var name []byte
			name, err = readString(decoder)
			e.DType = string(name)
		case "shape":
			e.Shape, err = readInts(decoder)
		case "data_offsets":
			e.Offsets, err = readInts(decoder)
		default:
			err = decoder.SkipValue()
		}
		return err
	})
}

// readMembers reads a JSON object. member must read the value of each key.
func readMembers(decoder *jsontext.Decoder, member func(key []byte) error) error {
	err := expect(decoder, '{')
	for err == nil && decoder.PeekKind() != '}' {
		var key []byte
		if key, err = readString(decoder); err == nil {
			err = member(key)
		}
	}
	if err != nil {
		return err
	}
	return expect(decoder, '}')
}

func readString(decoder *jsontext.Decoder) ([]byte, error) {
	quoted, err := decoder.ReadValue()
	switch {
	case err != nil:
		return nil, err
	case quoted.Kind() == '"' && bytes.IndexByte(quoted, '\\') < 0:
		return quoted[1 : len(quoted)-1], nil
	}
	return jsontext.AppendUnquote(nil, quoted)
}

func readInts(decoder *jsontext.Decoder) ([]int, error) {
	if err := expect(decoder, '['); err != nil {
		return nil, err
	}
	values := make([]int, 0, 4)
	for decoder.PeekKind() != ']' {
		text, err := decoder.ReadValue()
		if err != nil {
			return nil, err
		}
		value, err := strconv.Atoi(string(text))
		if err != nil {
			return nil, fmt.Errorf("%.40s is not a whole number", text)
		}
		if values = append(values, value); len(values) > maxAxes {
			return nil, tooMany("the number of axes", maxAxes)
		}
	}
	return slices.Clip(values), expect(decoder, ']')
}

func expect(decoder *jsontext.Decoder, kind jsontext.Kind) error {
	token, err := decoder.ReadToken()
	if err == nil && token.Kind() != kind {
		err = fmt.Errorf("it has %v where %v belongs", token.Kind(), kind)
	}
	return err
}

func (e headerEntry) tensor(data io.ReaderAt, start int64) (*Tensor, error) {
	if e.DType == "" || e.Shape == nil || len(e.Offsets) != 2 {
		return nil, errors.New("a tensor needs a dtype, a shape and two data_offsets")
	}
	begin, end := int64(e.Offsets[0]), int64(e.Offsets[1])
	if begin < 0 || end < begin || end > 16*maxElements {
		return nil, fmt.Errorf("data_offsets %v are no range of bytes", e.Offsets)
	}
	if err := checkShape(e.Shape); err != nil {
		return nil, err
	}
	t := &Tensor{DType: safetensorsDTypes[e.DType], Shape: e.Shape}
	t.storage = &storage{data: data, start: start + begin, size: end - begin}
	if t.DType == "" {
		t.DType, t.unreadable = DType(e.DType), fmt.Errorf("its dtype %q is unknown", e.DType)
	} else if t.Bytes() != end-begin {
		return nil, fmt.Errorf("%s of shape %v takes %d bytes, and data_offsets give %d", t.DType, t.Shape, t.Bytes(), end-begin)
	}
	if last := len(t.Shape) - 1; t.DType == float4 && last >= 0 && t.Shape[last]%2 == 0 {
		t.DType, t.Shape[last] = float4Pair, t.Shape[last]/2
	}
	return t, nil
}

// checkTiling requires, as the format does, that the tensors fill the rest of the file with no gap or overlap.
func checkTiling(tensors Tensors, start, fileSize int64) error {
	storages := make([]*storage, 0, len(tensors))
	for _, t := range tensors {
		storages = append(storages, t.storage)
	}
	slices.SortFunc(storages, func(a, b *storage) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.size, b.size))
	})
	end := start
	for _, s := range storages {
		if s.start != end {
			return fmt.Errorf("the safetensors header is corrupted: tensors overlap or leave a gap at data offset %d", min(s.start, end)-start)
		}
		end += s.size
	}
	switch {
	case end > fileSize:
		return truncated(end, fileSize)
	case end < fileSize:
		return fmt.Errorf("the file is corrupted: %d bytes follow its last tensor", fileSize-end)
	}
	return nil
}
