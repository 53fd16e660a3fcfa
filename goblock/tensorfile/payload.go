package tensorfile

import (
	"errors"
	"io"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/transform"

	"github.com/torchparity/torchparity/goblock/tensor"
)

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
