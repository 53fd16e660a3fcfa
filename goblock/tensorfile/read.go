package tensorfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"runtime"
	"slices"
	"sync"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// chunkBytes is how much is read at a time: little enough to be checksummed and decoded while it is in cache.
const chunkBytes = 256 << 10

// Values reads a tensor and converts it to T, as [Decode] does. The caller owns the result.
func Values[T tensor.Element](t *Tensor) (tensor.Tensor[T], error) {
	if t == nil {
		return tensor.Tensor[T]{}, errors.New("there is no such tensor")
	}
	if t.castFrom != nil && (t.DType == dtypeOf[T]() || t.DType.holds(t.castFrom.DType)) {
		t = t.castFrom
	}
	if err := cmp.Or(t.unreadable, t.DType.decodable()); err != nil {
		return tensor.Tensor[T]{}, err
	}
	values := tensor.Tensor[T]{Shape: append(tensor.Shape{}, t.Shape...), Data: make([]T, t.Shape.Len())}
	var err error
	if pieces := t.pieces(); pieces > 1 {
		err = t.readInPieces(pieces, func(from, to int, r io.Reader) error { return fill(values.Data[from:to], r, t.DType) })
	} else {
		var r io.Reader
		if r, err = t.Reader(); err == nil {
			err = fill(values.Data, r, t.DType)
		}
	}
	if err != nil {
		return tensor.Tensor[T]{}, err
	}
	return values, nil
}

// chunks spares a model's worth of tensors a scratch buffer each.
var chunks = sync.Pool{New: func() any { return new([chunkBytes]byte) }}

func fill[T tensor.Element](dst []T, r io.Reader, dtype DType) (err error) {
	size := dtype.size()
	inPlace := dtype == dtypeOf[T]() && dtype != Bool // a Go bool must be exactly 0 or 1
	scratch := chunks.Get().(*[chunkBytes]byte)
	defer chunks.Put(scratch)
	for part := range slices.Chunk(dst, chunkBytes/size) {
		prefault(bytesOf(part))
		if raw := scratch[:len(part)*size]; inPlace {
			err = readFull(r, bytesOf(part))
		} else if err = readFull(r, raw); err == nil {
			err = Decode(part, raw, dtype)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Reader streams the tensor's t.Bytes() bytes: row-major, little-endian elements of t.DType.
// It holds only a bounded part of a stored tensor in memory, and fails if the data is damaged.
func (t *Tensor) Reader() (io.Reader, error) {
	switch {
	case t.unreadable != nil || bigEndianHost:
		return nil, cmp.Or(t.unreadable, checkHost())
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

// minPieceBytes is the least that is worth a goroutine.
const minPieceBytes = 2 * chunkBytes

// pieces says into how many parts reading t can usefully be split.
func (t *Tensor) pieces() int {
	if t.storage == nil || t.strides != nil || t.storage.isPacked() || t.storage.bigEndian || t.Bytes() < 2*minPieceBytes {
		return 1
	}
	return min(runtime.GOMAXPROCS(0), int(t.Bytes()/minPieceBytes))
}

// readInPieces calls read, all at once, with the bytes of each of several ranges of elements.
func (t *Tensor) readInPieces(pieces int, read func(from, to int, r io.Reader) error) error {
	s, size := t.storage, int64(t.DType.size())
	// If the pieces make up the whole storage, their checksums make up its checksum, and one pass is enough.
	summing := s.checksum != 0 && t.Bytes() == s.size
	if !summing {
		if _, err := s.random(); err != nil {
			return err
		}
	}
	bound := func(piece int) int { return t.Shape.Len() * piece / pieces }
	errs, sums := make([]error, pieces), make([]uint32, pieces)
	var group sync.WaitGroup
	for i := range pieces {
		group.Go(func() {
			var r io.Reader = io.NewSectionReader(s.data, s.start+t.offset+int64(bound(i))*size, int64(bound(i+1)-bound(i))*size)
			hash := crc32.NewIEEE()
			if summing {
				r = io.TeeReader(r, hash)
			}
			errs[i] = read(bound(i), bound(i+1), r)
			sums[i] = hash.Sum32()
		})
	}
	group.Wait()
	if err := cmp.Or(errs...); err != nil || !summing {
		return err
	}
	var whole uint32
	for i, sum := range sums {
		whole = joinChecksums(whole, sum, int64(bound(i+1)-bound(i))*size)
	}
	if whole != s.checksum {
		return errChecksum
	}
	return nil
}

// joinChecksums returns the CRC-32 of two runs of bytes in a row: the first's, times x^(8*secondBytes), plus the second's.
func joinChecksums(first, second uint32, secondBytes int64) uint32 {
	const xToThe8 = 1 << (31 - 8) // the top bit is the constant term
	for power := uint32(xToThe8); secondBytes > 0; power, secondBytes = crcProduct(power, power), secondBytes/2 {
		if secondBytes%2 == 1 {
			first = crcProduct(first, power)
		}
	}
	return first ^ second
}

// crcProduct multiplies two polynomials modulo CRC-32's.
func crcProduct(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= a >> 31 * b
		b = b>>1 ^ b&1*crc32.IEEE
	}
	return product
}
