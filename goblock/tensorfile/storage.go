package tensorfile

import (
	"bytes"
	"compress/flate"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"sync"
	"weak"
)

// storage is a run of bytes that one or more tensors view: part of a file, or a zip entry.
type storage struct {
	data      io.ReaderAt
	start     int64
	size      int64
	bigEndian bool

	checksum uint32 // CRC-32 of all size bytes, or 0 for none: PyTorch can be told to write none
	deflated int64  // the length in the file, if it is compressed
	// unpack, if set, gives the bytes in place of data: those of an array inside a pickle.
	unpack func() (io.Reader, error)

	mutex    sync.Mutex
	verified bool
	inflated weak.Pointer[bytes.Reader] // shared by the storage's views for as long as memory is not wanted back
}

var (
	errTruncated = errors.New("the file is truncated")
	errShrunk    = fmt.Errorf("%w: it has become shorter since it was opened", errTruncated)
	errChecksum  = errors.New("the file is corrupted: the data does not match its checksum")
)

func truncated(need, have int64) error {
	return fmt.Errorf("%w: it needs at least %d bytes and has %d; copy or download it again", errTruncated, need, have)
}

// stream returns length bytes from offset on. The read that returns the last of them also checks the checksum.
func (s *storage) stream(offset, length int64) (io.Reader, error) {
	if 2*length <= s.size || s.checksum == 0 && s.deflated == 0 {
		source, err := s.random()
		if err != nil {
			return nil, err
		}
		return &exactReader{r: io.NewSectionReader(source, offset, length), left: length}, nil
	}
	whole := s.whole()
	if _, err := io.CopyN(io.Discard, whole, offset); err != nil {
		return nil, err
	}
	return &exactReader{r: whole, left: length, drain: true}, nil
}

// random gives access to the bytes in any order, once they have all been checked.
func (s *storage) random() (io.ReaderAt, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.isPacked() {
		return s.inflate()
	}
	if s.checksum != 0 && !s.verified {
		if _, err := io.Copy(io.Discard, s.whole()); err != nil {
			return nil, err
		}
		s.verified = true
	}
	return io.NewSectionReader(s.data, s.start, s.size), nil
}

// isPacked reports whether the bytes can only be had in order.
func (s *storage) isPacked() bool { return s.deflated > 0 || s.unpack != nil }

func (s *storage) inflate() (io.ReaderAt, error) {
	if inflated := s.inflated.Value(); inflated != nil {
		return inflated, nil
	}
	r, err := s.whole(), error(nil)
	if s.unpack != nil {
		r, err = s.unpack()
	}
	if err != nil {
		return nil, err
	}
	data := make([]byte, s.size)
	if err := readFull(r, data); err != nil {
		return nil, err
	}
	inflated := bytes.NewReader(data)
	s.inflated = weak.Make(inflated)
	return inflated, nil
}

// whole reads all of the storage, inflating and checking it.
func (s *storage) whole() io.Reader {
	var r io.Reader = io.NewSectionReader(s.data, s.start, s.size)
	if s.deflated > 0 {
		r = flate.NewReader(io.NewSectionReader(s.data, s.start, s.deflated))
	}
	return &checkedReader{storage: s, exact: exactReader{r: r, left: s.size}}
}

type checkedReader struct {
	*storage
	exact exactReader
	sum   uint32
}

func (c *checkedReader) Read(p []byte) (int, error) {
	n, err := c.exact.Read(p)
	c.sum = crc32.Update(c.sum, crc32.IEEETable, p[:n])
	switch {
	case c.deflated > 0 && (errors.Is(err, errShrunk) || errors.As(err, new(flate.CorruptInputError))):
		return 0, errors.New("the file is corrupted: its compressed data is damaged or cut short")
	case c.exact.left == 0 && c.checksum != 0 && c.sum != c.checksum:
		return 0, errChecksum
	}
	return n, err
}

// exactReader gives exactly left more bytes, or an error.
type exactReader struct {
	r     io.Reader
	left  int64
	drain bool // read r to its end before the last bytes are given out
}

func (e *exactReader) Read(p []byte) (int, error) {
	if e.left == 0 {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), e.left)]
	err := readFull(e.r, p)
	if err == nil && e.drain && int64(len(p)) == e.left {
		_, err = io.Copy(io.Discard, e.r)
	}
	if err != nil {
		return 0, err
	}
	e.left -= int64(len(p))
	return len(p), nil
}

// readFull and readAt are for data whose length was checked when the file was opened.
func readFull(r io.Reader, buffer []byte) error {
	_, err := io.ReadFull(r, buffer)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errShrunk
	}
	return err
}

func readAt(r io.ReaderAt, buffer []byte, offset int64) error {
	return readFull(io.NewSectionReader(r, offset, int64(len(buffer))), buffer)
}
