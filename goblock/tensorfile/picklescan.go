package tensorfile

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/transform"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// The pickle opcodes that the scanner names. Python's pickletools documents them all.
const (
	opStop        = '.'
	opNone        = 'N'
	opInt         = 'J'
	opPersistent  = 'Q'
	opUnicode8    = 0x8d
	opUnicode     = 'X'
	opLongPut     = 'r'
	opLong        = 0x8a
	opMemoize     = 0x94
	opLongLong    = 0x8b
	opPop         = '0'
	opNewObject   = 0x81
	opNewObjectEx = 0x92 // with keyword arguments
)

// opcodeKind is what the scanner must do with an opcode.
type opcodeKind byte

const (
	noOpcode opcodeKind = iota
	plainOpcode
	buildsObject
	opensMark
	closesMark
	startsFrame
	takesLong
	takesText // a string, bytes or a bytearray, after its length
	takesLine
	takesClass
	putsMemo
	getsMemo
)

// opcodes gives each opcode's kind, and the size of its fixed argument or of the length that precedes its text.
var opcodes = func() (table [256]struct {
	kind          opcodeKind
	argumentBytes uint64
}) {
	for kind, members := range map[opcodeKind]string{
		plainOpcode:  ".02Na)sKMJG\x80\x82\x83\x84\x88\x89\x97\x98",
		buildsObject: "RQb}]\x81\x85\x86\x87\x8f\x92\x93",
		opensMark:    "(", closesMark: "1deltou\x90\x91", startsFrame: "\x95",
		takesLong: "\x8a\x8b", takesText: "TUXBC\x8c\x8d\x8e\x96", takesLine: "FILPSVgp", takesClass: "ci",
		putsMemo: "qr\x94", getsMemo: "hj",
	} {
		for _, opcode := range []byte(members) {
			table[opcode].kind = kind
		}
	}
	for size, members := range map[uint64]string{1: "KUChq\x80\x82\x8a\x8c", 2: "M\x83", 4: "JTXBjr\x84\x8b", 8: "G\x8d\x8e\x95\x96"} {
		for _, opcode := range []byte(members) {
			table[opcode].argumentBytes = size
		}
	}
	return table
}()

const (
	// maxKeptText is the longest string or bytes object that is kept. A longer one is a payload, not a name.
	maxKeptText = 16 << 10
	// standIn disguises a name, so that gopickle leaves to FindClass even the classes that it would build itself.
	standIn     = "\x00"
	orderedDict = "OrderedDict"

	// What gopickle and the stand-ins allocate, roughly, in bytes.
	costOfOpcode, costOfPut, costOfObject, costOfMark = 40, 16, 120, 300
)

// pickleScanner copies a pickle into a form that gopickle can be trusted with. gopickle allocates whatever
// length it is told, so the copy has no frames, no long payloads, and only as many opcodes as fit in memory.
// It also memoises only the objects that are referred to again, which are few.
type pickleScanner struct {
	pickle   *storage
	in       *bufio.Reader
	position int64

	payloads     []*payload // the copy refers to each by its index, as a persistent id
	out          []byte
	puts         []put
	used         map[uint32]bool
	memoSize     uint64
	memory, open int
}

// put is a place in the copy where the object on top of the stack got a number.
type put struct{ at, number uint32 }

func newPickleScanner(pickle *storage) *pickleScanner {
	return &pickleScanner{pickle: pickle, in: bufio.NewReaderSize(pickle.whole(), int(min(pickle.size, maxKeptText)))}
}

// next returns the copy of the next pickle in the input.
func (s *pickleScanner) next() ([]byte, error) {
	*s = pickleScanner{pickle: s.pickle, in: s.in, position: s.position, used: map[uint32]bool{}}
	for {
		opcode, err := s.copyOpcode()
		switch {
		case err != nil && errors.Is(err, io.EOF):
			return nil, fmt.Errorf("%w: its pickle stops short; copy or download it again", errTruncated)
		case err != nil:
			return nil, err
		case s.open > maxNesting:
			return nil, tooMany("the depth of nesting", maxNesting)
		case s.memory+4*len(s.out) > maxPickleMemory:
			return nil, tooMany("the memory for the pickle's objects, in bytes,", maxPickleMemory)
		case opcode == opStop:
			return s.withUsedPuts(), nil
		}
	}
}

func (s *pickleScanner) withUsedPuts() []byte {
	whole := make([]byte, 0, len(s.out)+5*len(s.used))
	var copied uint32
	for _, p := range s.puts {
		if s.used[p.number] {
			whole = binary.LittleEndian.AppendUint32(append(append(whole, s.out[copied:p.at]...), opLongPut), p.number)
			copied = p.at
		}
	}
	return append(whole, s.out[copied:]...)
}

func (s *pickleScanner) copyOpcode() (byte, error) {
	opcode, err := s.in.ReadByte()
	if err != nil {
		return 0, err
	}
	s.position++
	s.memory += costOfOpcode
	var raw []byte
	var argument uint64
	if size := opcodes[opcode].argumentBytes; size > 0 {
		if raw, err = s.take(size); err != nil {
			return 0, err
		}
		for i, b := range raw {
			argument |= uint64(b) << (8 * i)
		}
	}
	switch opcodes[opcode].kind {
	case noOpcode:
		return 0, fmt.Errorf("byte %d is no pickle opcode", s.position-1)
	case startsFrame:
		return opcode, nil
	case putsMemo:
		s.memory += costOfPut - costOfOpcode
		if opcode == opMemoize {
			argument = s.memoSize
		}
		s.puts, s.memoSize = append(s.puts, put{uint32(len(s.out)), uint32(argument)}), max(s.memoSize, argument+1)
		return opcode, nil
	case takesLong:
		return opcode, s.copyLong(opcode, argument)
	case takesText:
		return opcode, s.copyText(opcode, argument)
	case takesLine:
		s.out = append(s.out, opcode)
		return opcode, s.copyLine()
	case takesClass:
		s.out, s.memory = append(append(s.out, opcode), standIn...), s.memory+costOfObject
		return opcode, cmp.Or(s.copyLine(), s.copyLine()) // the module, then the name
	case getsMemo:
		if argument >= s.memoSize {
			return 0, fmt.Errorf("it refers to object %d before there is one", argument)
		}
		s.used[uint32(argument)] = true
	case buildsObject:
		s.memory += costOfObject
		if opcode == opNewObjectEx { // for which gopickle would copy the arguments, however many
			s.out, opcode = append(s.out, opPop), opNewObject
		}
	case opensMark:
		s.open++
		s.memory += costOfMark
	case closesMark:
		s.open = max(s.open-1, 0)
	}
	s.out = append(append(s.out, opcode), raw...)
	return opcode, nil
}

func (s *pickleScanner) copyLong(opcode byte, length uint64) error {
	// Neither is a size or a key: hundreds of digits, or more than gopickle's int holds on this machine.
	if opcode == opLongLong || length > strconv.IntSize/8 && length <= 8 {
		s.out = append(s.out, opNone)
		return s.skip(length)
	}
	digits, err := s.take(length)
	if length == 0 { // zero, on which gopickle panics
		digits = []byte{0}
	}
	s.out = append(append(s.out, opLong, byte(len(digits))), digits...)
	return err
}

// copyText makes a string of bytes too, as gopickle panics when bytes are a key or in a set.
func (s *pickleScanner) copyText(opcode byte, length uint64) error {
	if length > maxKeptText {
		return s.referToPayload(opcode == opUnicode || opcode == opUnicode8, length)
	}
	text, err := s.take(length)
	if string(text) == orderedDict { // from protocol 4 on, a class is named by ordinary strings
		text = []byte(standIn + orderedDict)
	}
	s.out = append(binary.LittleEndian.AppendUint32(append(s.out, opUnicode), uint32(len(text))), text...)
	return err
}

func (s *pickleScanner) referToPayload(isString bool, length uint64) error {
	p := &payload{pickle: s.pickle, start: s.position, length: int64(length), isString: isString}
	s.out = append(binary.LittleEndian.AppendUint32(append(s.out, opInt), uint32(len(s.payloads))), opPersistent)
	s.payloads = append(s.payloads, p)
	if !isString || length > maxPickleBytes {
		return s.skip(length)
	}
	for left := length; left > 0; left -= min(left, maxKeptText) {
		text, err := s.take(min(left, maxKeptText))
		if err != nil {
			return err
		}
		for _, b := range text {
			if utf8.RuneStart(b) {
				p.characters++
			}
		}
	}
	return nil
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
	if err == nil {
		return data, s.skip(n)
	}
	if errors.Is(err, bufio.ErrBufferFull) { // the buffer is smaller than maxKeptText only if the input is
		return nil, io.EOF
	}
	return nil, err
}

func (s *pickleScanner) skip(n uint64) error {
	if n > maxPickleBytes || s.position+int64(n) > maxPickleBytes {
		return tooMany("the size of the pickle, in bytes,", maxPickleBytes)
	}
	skipped, err := s.in.Discard(int(n))
	s.position += int64(skipped)
	return err
}

// payload stands for a long string or bytes object, which stays in the pickle until it is read.
type payload struct {
	pickle        *storage
	start, length int64
	characters    int64 // if it is a string
	isString      bool
}

// bytesIn returns the content of a pickled bytes or bytearray, or nil if the value is neither.
// A short bytes object has become a string, so a string counts too.
func bytesIn(value any) *storage {
	switch value := value.(type) {
	case string:
		return &storage{data: strings.NewReader(value), size: int64(len(value))}
	case *payload:
		if !value.isString {
			return &storage{size: value.length, unpack: value.reader}
		}
	case *object:
		switch name := nameOf(value); {
		case value.class == "_codecs.encode" && len(value.args) == 2 && value.args[1] == "latin1":
			return latin1(value.args[0])
		case name != "bytes" && name != "bytearray" || len(value.args) > 1:
		case len(value.args) == 0:
			return bytesIn("")
		case nameOf(value.args[0]) != "bytes" && nameOf(value.args[0]) != "bytearray":
			return bytesIn(value.args[0])
		}
	}
	return nil
}

// latin1 reads bytes as protocol 2 writes them: as a string with one character for each.
func latin1(value any) *storage {
	var text *payload
	switch value := value.(type) {
	case string:
		text = &payload{pickle: bytesIn(value), length: int64(len(value)), characters: int64(utf8.RuneCountInString(value))}
	case *payload:
		text = value
	default:
		return nil
	}
	return &storage{size: text.characters, unpack: func() (io.Reader, error) {
		r, err := text.reader()
		return transform.NewReader(r, charmap.ISO8859_1.NewEncoder()), err
	}}
}

func (p *payload) reader() (io.Reader, error) { return p.pickle.stream(p.start, p.length) }

// rawData returns as a uint8 tensor what a pickle holds as plain bytes, if that is data and not a name or a setting:
// the content of a BytesIO or an array.array, or any long run of bytes.
func rawData(value any) *Tensor {
	var content *storage
	o, _ := value.(*object)
	switch {
	case o != nil && o.class == "_io.BytesIO" && len(sequenceOf(o.state)) > 0:
		content = bytesIn(sequenceOf(o.state)[0])
	case o != nil && o.class == "array._array_reconstructor" && len(o.args) == 4:
		content = bytesIn(o.args[3])
	case o != nil && o.class == "array.array": // protocol 2 lists the numbers one by one
		return &Tensor{DType: "other", unreadable: errors.New("it is an array.array; save it as a tensor or a NumPy array")}
	default:
		if content = bytesIn(value); content != nil && content.size <= maxKeptText {
			return nil
		}
	}
	if content == nil {
		return nil
	}
	return &Tensor{DType: Uint8, Shape: tensor.Shape{int(content.size)}, storage: content}
}
