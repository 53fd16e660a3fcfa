package tensorfile

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

// The pickle opcodes that the scanner treats specially. Python's pickletools documents them all.
const (
	opMark       = '('
	opStop       = '.'
	opGlobal     = 'c'
	opInstance   = 'i'
	opNone       = 'N'
	opUnicode    = 'X'
	opGet        = 'h'
	opLongGet    = 'j'
	opPut        = 'q'
	opLongPut    = 'r'
	opLong       = 0x8a
	opLongLong   = 0x8b
	opMemoize    = 0x94
	opFrame      = 0x95
	closesMark   = "1deiltou\x90\x91"
	buildsObject = "R}]\x81\x85\x86\x87\x8f\x92\x93Qcb"
	takesLine    = "FILPSVgp"
	takesText    = "TUXBC\x8c\x8d\x8e\x96" // strings, bytes and bytearrays, after their length
)

// argumentBytes gives the size of each opcode's fixed argument, or of the length that precedes its text.
var argumentBytes = func() (sizes [256]int) {
	for i := range sizes {
		sizes[i] = -1
	}
	for size, opcodes := range map[int]string{
		0: "(.02NQa)s\x88\x89\x94\x97\x98" + closesMark + buildsObject + takesLine,
		1: "KUChq\x80\x82\x8a\x8c",
		2: "M\x83",
		4: "JTXBjr\x84\x8b",
		8: "G\x8d\x8e\x95\x96",
	} {
		for _, opcode := range []byte(opcodes) {
			sizes[opcode] = size
		}
	}
	return sizes
}()

const (
	// maxKeptText is the longest string or bytes object that is kept. A longer one is a payload, not a name.
	maxKeptText = 16 << 10
	// standIn marks a module name, so that gopickle leaves every class to FindClass, even those that it knows.
	standIn = "?"

	// What gopickle allocates, roughly, in bytes.
	costOfOpcode, costOfObject, costOfMark = 40, 120, 300
)

// pickleScanner copies a pickle into a form that gopickle can be trusted with. gopickle allocates whatever
// length it is told, so the copy has no frames, no long payloads, and only as many opcodes as fit in memory.
type pickleScanner struct {
	in       *bufio.Reader
	position int64

	out                []byte
	memory, open, memo int
}

func newPickleScanner(r io.Reader, size int64) *pickleScanner {
	return &pickleScanner{in: bufio.NewReaderSize(r, int(min(size, maxKeptText)))}
}

// next returns the copy of the next pickle in the input.
func (s *pickleScanner) next() ([]byte, error) {
	s.out, s.memory, s.open, s.memo = nil, 0, 0, 0
	for {
		opcode, err := s.copyOpcode()
		switch {
		case errors.Is(err, io.EOF):
			return nil, fmt.Errorf("%w: its pickle stops short; copy or download it again", errTruncated)
		case err != nil:
			return nil, err
		case s.open > maxNesting:
			return nil, tooMany("the depth of nesting", maxNesting)
		case s.memory+2*len(s.out) > maxPickleMemory:
			return nil, tooMany("the memory for the pickle's objects, in bytes,", maxPickleMemory)
		case opcode == opStop:
			return s.out, nil
		}
	}
}

func (s *pickleScanner) copyOpcode() (byte, error) {
	opcode, err := s.in.ReadByte()
	if err != nil {
		return 0, err
	}
	if s.position++; argumentBytes[opcode] < 0 {
		return 0, fmt.Errorf("byte %d is no pickle opcode", s.position-1)
	}
	raw, err := s.take(uint64(argumentBytes[opcode]))
	if err != nil {
		return 0, err
	}
	var padded [8]byte
	copy(padded[:], raw)
	argument := binary.LittleEndian.Uint64(padded[:])
	s.account(opcode, argument)

	switch {
	case opcode == opFrame:
	case opcode == opLong && argument == 0: // zero, on which gopickle panics
		s.out = append(s.out, opLong, 1, 0)
	case opcode == opLong:
		digits, err := s.take(argument)
		s.out = append(append(s.out, opLong, byte(len(digits))), digits...)
		return opcode, err
	case opcode == opLongLong:
		s.out = append(s.out, opNone)
		return opcode, s.skip(argument)
	case among(takesText, opcode):
		return opcode, s.copyText(argument)
	case among(takesLine, opcode):
		s.out = append(s.out, opcode)
		return opcode, s.copyLine()
	case opcode == opGlobal || opcode == opInstance:
		s.out = append(append(s.out, opcode), standIn...)
		if err := s.copyLine(); err != nil {
			return 0, err
		}
		return opcode, s.copyLine()
	case (opcode == opGet || opcode == opLongGet) && argument >= uint64(s.memo):
		return 0, fmt.Errorf("it refers to object %d before there is one", argument)
	default:
		s.out = append(append(s.out, opcode), raw...)
	}
	return opcode, nil
}

func (s *pickleScanner) account(opcode byte, argument uint64) {
	s.memory += costOfOpcode
	switch {
	case opcode == opMark:
		s.open++
		s.memory += costOfMark
	case among(closesMark, opcode):
		s.open = max(s.open-1, 0)
	case among(buildsObject, opcode):
		s.memory += costOfObject
	case opcode == opMemoize:
		s.memo++
	case opcode == opPut || opcode == opLongPut:
		s.memo = max(s.memo, int(argument)+1)
	}
}

func among(opcodes string, opcode byte) bool { return strings.IndexByte(opcodes, opcode) >= 0 }

// copyText makes a string of bytes too, as gopickle panics when bytes are a key or in a set.
func (s *pickleScanner) copyText(length uint64) (err error) {
	var text []byte
	if length > maxKeptText {
		err = s.skip(length)
	} else {
		text, err = s.take(length)
	}
	s.out = append(binary.LittleEndian.AppendUint32(append(s.out, opUnicode), uint32(len(text))), text...)
	return err
}

func (s *pickleScanner) copyLine() error {
	line, err := s.in.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		return errors.New("a line of it does not end")
	}
	s.position += int64(len(line))
	s.out = append(s.out, line...)
	return err
}

// take returns the next n bytes, which are valid until the next read.
func (s *pickleScanner) take(n uint64) ([]byte, error) {
	data, err := s.in.Peek(int(n))
	if errors.Is(err, bufio.ErrBufferFull) { // the buffer is smaller than maxKeptText only if the input is
		return nil, io.EOF
	} else if err != nil {
		return nil, err
	}
	return data, s.skip(n)
}

func (s *pickleScanner) skip(n uint64) error {
	if n > maxPickleBytes || s.position+int64(n) > maxPickleBytes {
		return tooMany("the size of the pickle, in bytes,", maxPickleBytes)
	}
	skipped, err := s.in.Discard(int(n))
	s.position += int64(skipped)
	return err
}
