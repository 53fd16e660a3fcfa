package tensorfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// chunkBytes is how much is read at a time: little enough to be checksummed and decoded while it is in cache.
const chunkBytes = 256 << 10

// Values reads a tensor and converts it to T, as [Decode] does. The caller owns the result.
func Values[T tensor.Element](t *Tensor) (tensor.Tensor[T], error) {
	if t == nil {
		return tensor.Tensor[T]{}, errors.New("there is no such tensor")
	}
	want := dtypeOf[T]()
	if t.castFrom != nil && (t.DType == want || t.DType.holds(t.castFrom.DType)) {
		t = t.castFrom
	}
	if err := errors.Join(t.unreadable, t.DType.decodable()); err != nil {
		return tensor.Tensor[T]{}, err
	}
	r, err := t.Reader()
	if err != nil {
		return tensor.Tensor[T]{}, err
	}
	values := tensor.Tensor[T]{Shape: append(tensor.Shape{}, t.Shape...), Data: make([]T, t.Shape.Len())}
	size := t.DType.size()
	inPlace := t.DType == want && want != Bool // a Go bool must be exactly 0 or 1
	var raw []byte
	if !inPlace {
		raw = make([]byte, min(t.Bytes(), chunkBytes))
	}
	for part := range slices.Chunk(values.Data, chunkBytes/size) {
		if inPlace {
			err = readFull(r, bytesOf(part))
		} else if err = readFull(r, raw[:len(part)*size]); err == nil {
			err = Decode(part, raw[:len(part)*size], t.DType)
		}
		if err != nil {
			return tensor.Tensor[T]{}, err
		}
	}
	return values, nil
}

// Reader streams the tensor's t.Bytes() bytes: row-major, little-endian elements of t.DType.
// It holds only a bounded part of a stored tensor in memory, and fails if the data is damaged.
func (t *Tensor) Reader() (io.Reader, error) {
	switch {
	case t.unreadable != nil:
		return nil, t.unreadable
	case t.Bytes() == 0:
		return bytes.NewReader(nil), nil
	case t.castFrom != nil:
		return t.castReader()
	case t.compute != nil:
		data, err := t.compute()
		if err != nil {
			return nil, err
		}
		computed := *t
		computed.compute, computed.storage = nil, &storage{data: bytes.NewReader(data), size: int64(len(data))}
		return computed.Reader()
	case t.storage == nil:
		return nil, errors.New("the tensor has no data: make one with Open or From")
	case t.strides != nil:
		return t.stridedReader()
	}
	r, err := t.storage.stream(t.offset, t.Bytes())
	if err != nil || !t.storage.bigEndian {
		return r, err
	}
	return newBlockReader(t.Bytes(), chunkBytes, func(block []byte) ([]byte, error) {
		err := readFull(r, block)
		swapBytes(block, t.DType)
		return block, err
	}), nil
}

func (t *Tensor) castReader() (io.Reader, error) {
	from := t.castFrom.DType
	if !t.DType.IsFloat() {
		return nil, fmt.Errorf("cannot cast %s to %s", from, t.DType)
	}
	r, err := t.castFrom.Reader()
	if err != nil {
		return nil, err
	}
	raw := make([]byte, min(t.Shape.Len(), chunkBytes/t.DType.size())*from.size())
	return newBlockReader(t.Bytes(), chunkBytes, func(block []byte) ([]byte, error) {
		raw := raw[:len(block)/t.DType.size()*from.size()]
		if err := readFull(r, raw); err != nil {
			return nil, err
		}
		return block, castFloats(block, t.DType, raw, from)
	}), nil
}

// blockReader serves bytes that are produced a block at a time. fill returns the part of the block that it filled.
type blockReader struct {
	fill           func(block []byte) ([]byte, error)
	buffer, unread []byte
	left           int64
}

func newBlockReader(total int64, blockBytes int, fill func([]byte) ([]byte, error)) *blockReader {
	return &blockReader{fill: fill, buffer: make([]byte, min(total, int64(blockBytes))), left: total}
}

func (b *blockReader) Read(p []byte) (int, error) {
	if len(b.unread) == 0 {
		if b.left == 0 {
			return 0, io.EOF
		}
		filled, err := b.fill(b.buffer[:min(int64(len(b.buffer)), b.left)])
		if err != nil {
			return 0, err
		}
		b.unread = filled
		b.left -= int64(len(filled))
	}
	n := copy(p, b.unread)
	b.unread = b.unread[n:]
	return n, nil
}
