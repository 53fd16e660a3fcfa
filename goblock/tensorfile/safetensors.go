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

	"github.com/torchparity/torchparity/goblock/tensor"
)

const metadataKey = "__metadata__"

var safetensorsDTypes = dtypesBy(func(facts dtypeFacts) string { return facts.safetensors })

// headerEntry is one tensor in a safetensors header.
type headerEntry struct {
	DType   string    `json:"dtype"`
	Shape   shortList `json:"shape"`
	Offsets shortList `json:"data_offsets"`
}

// shortList is a JSON list of integers whose length is checked before it is allocated.
type shortList []int

func (l *shortList) UnmarshalJSON(text []byte) error {
	if length := bytes.Count(text, []byte(",")) + 1; length > maxAxes {
		return overLimit("the number of axes", uint64(length), maxAxes)
	}
	return json.Unmarshal(text, (*[]int)(l))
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

// parseHeader goes entry by entry, so that it stops at the first bad one and sees a name that is repeated.
func (f *File) parseHeader(header []byte, data io.ReaderAt, start int64) error {
	decoder := json.NewDecoder(bytes.NewReader(header))
	if _, err := decoder.Token(); err != nil {
		return err
	}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return err
		}
		name, _ := key.(string)
		var entry headerEntry
		switch {
		case len(f.Tensors) == maxTensors:
			return tooMany("the number of tensors", maxTensors)
		case f.Tensors[name] != nil:
			err = errors.New("the name is repeated")
		case name == metadataKey:
			err = decoder.Decode(&f.Metadata)
		default:
			if err = decoder.Decode(&entry); err == nil {
				f.Tensors[name], err = entry.tensor(data, start)
			}
		}
		if err != nil {
			return fmt.Errorf("%.200q: %w", name, err)
		}
	}
	if _, err := decoder.Token(); err != nil {
		return err
	}
	if len(bytes.TrimSpace(header[decoder.InputOffset():])) > 0 {
		return errors.New("only spaces may follow its JSON")
	}
	return nil
}

func (e headerEntry) tensor(data io.ReaderAt, start int64) (*Tensor, error) {
	if e.DType == "" || e.Shape == nil || len(e.Offsets) != 2 {
		return nil, errors.New("a tensor needs a dtype, a shape and two data_offsets")
	}
	begin, end := int64(e.Offsets[0]), int64(e.Offsets[1])
	if begin < 0 || end < begin || end > 16*maxElements {
		return nil, fmt.Errorf("data_offsets %v are no range of bytes", e.Offsets)
	}
	if err := checkShape(tensor.Shape(e.Shape)); err != nil {
		return nil, err
	}
	t := &Tensor{DType: safetensorsDTypes[e.DType], Shape: tensor.Shape(e.Shape)}
	t.storage = &storage{data: data, start: start + begin, size: end - begin}
	if t.DType == "" {
		t.DType, t.unreadable = DType(e.DType), fmt.Errorf("its dtype %q is unknown", e.DType)
	} else if t.Bytes() != end-begin {
		return nil, fmt.Errorf("%s of shape %v takes %d bytes, and data_offsets give %d", t.DType, t.Shape, t.Bytes(), end-begin)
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
