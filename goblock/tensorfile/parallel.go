package tensorfile

import (
	"cmp"
	"hash/crc32"
	"io"
	"runtime"
	"sync"
)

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
