package tensorfile

import (
	"errors"
	"fmt"
	"io"
)

// storage is a run of bytes that one or more tensors view.
type storage struct {
	data      io.ReaderAt
	start     int64
	size      int64
	bigEndian bool
}

var errShrunk = errors.New("the file has been truncated since it was opened")

// stream returns the bytes from offset to offset+length.
func (s *storage) stream(offset, length int64) (io.Reader, error) {
	return io.NewSectionReader(s.data, s.start+offset, length), nil
}

// random gives access to the bytes in any order.
func (s *storage) random() (io.ReaderAt, error) {
	return io.NewSectionReader(s.data, s.start, s.size), nil
}

// readFull is io.ReadFull for data whose length was checked when the file was opened.
func readFull(r io.Reader, buffer []byte) error {
	_, err := io.ReadFull(r, buffer)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errShrunk
	}
	return err
}

func readAt(r io.ReaderAt, buffer []byte, offset int64) error {
	if n, err := r.ReadAt(buffer, offset); n < len(buffer) {
		if errors.Is(err, io.EOF) {
			return errShrunk
		}
		return err
	}
	return nil
}

func truncated(need, have int64) error {
	return fmt.Errorf("the file is truncated: it needs %d bytes and has %d; copy or download it again", need, have)
}
