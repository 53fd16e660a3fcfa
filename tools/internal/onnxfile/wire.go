package onnxfile

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	windowBytes = 16 << 10
	// headBytes covers a field's tag, and its number or its length.
	headBytes = 20
	// maxTextBytes is the longest name that is read, and maxTotalText the most of them together.
	maxTextBytes, maxTotalText = 1 << 16, 256 << 20
)

var errCorrupted = errors.New("it is corrupted, or not an ONNX file")

// span is a stretch of the file.
type span struct{ offset, size int64 }

// field is one field of a protocol buffer. Its data stays in the file.
type field struct {
	number protowire.Number
	kind   protowire.Type
	value  uint64 // of a varint
	span          // of the value, without any length before it
}

// wire walks the messages of a file through a small window, so that the weights are skipped and not read.
// After the first error it yields nothing more.
type wire struct {
	file io.ReaderAt
	size int64
	err  error

	window []byte
	start  int64 // of the window
	text   int64 // how much has been read as names
}

func (w *wire) fail(err error) { w.err = cmp.Or(w.err, err) }

// peek returns the bytes of a short span, which hold until the next call.
func (w *wire) peek(s span) []byte {
	if s.offset < w.start || s.offset+s.size > w.start+int64(len(w.window)) {
		size := min(max(s.size, windowBytes), w.size-s.offset)
		w.window, w.start = append(w.window[:0], make([]byte, size)...), s.offset
		if n, err := w.file.ReadAt(w.window, s.offset); n < len(w.window) {
			w.fail(err)
		}
	}
	return w.window[s.offset-w.start:][:s.size]
}

// fields yields those of the message in a span.
func (w *wire) fields(message span) func(yield func(field) bool) {
	return func(yield func(field) bool) {
		for at, end := message.offset, message.offset+message.size; at < end && w.err == nil; {
			f, err := w.fieldAt(at, end)
			if err != nil {
				w.fail(err)
			} else if at = f.offset + f.size; !yield(f) {
				return
			}
		}
	}
}

func (w *wire) fieldAt(at, end int64) (f field, err error) {
	head := w.peek(span{at, min(headBytes, end-at)})
	var tagBytes, n int
	if f.number, f.kind, tagBytes = protowire.ConsumeTag(head); tagBytes < 0 {
		return f, errCorrupted
	}
	switch head = head[tagBytes:]; f.kind {
	case protowire.VarintType, protowire.BytesType:
		f.value, n = protowire.ConsumeVarint(head)
	case protowire.Fixed32Type, protowire.Fixed64Type:
		n = protowire.ConsumeFieldValue(f.number, f.kind, head)
	default:
		n = -1
	}
	if n < 0 {
		return f, errCorrupted
	}
	if f.span = (span{at + int64(tagBytes), int64(n)}); f.kind != protowire.BytesType {
		return f, nil
	}
	switch f.offset += int64(n); {
	case f.value <= uint64(end-f.offset):
		f.size = int64(f.value)
		return f, nil
	case end == w.size && f.value < 1<<40:
		return f, fmt.Errorf("it is truncated: it has %d bytes, and needs at least %d", w.size, f.offset+int64(f.value))
	}
	return f, errCorrupted
}

// message yields the fields of a field that is a message.
func (w *wire) message(f field) func(yield func(field) bool) {
	if f.kind != protowire.BytesType {
		w.fail(errCorrupted)
	}
	return w.fields(f.span)
}

func (w *wire) string(f field) string {
	if w.text += f.size; f.kind != protowire.BytesType {
		w.fail(errCorrupted)
	} else if f.size > maxTextBytes || w.text > maxTotalText {
		w.fail(errors.New("its names are too long to be read"))
	}
	if w.err != nil {
		return ""
	}
	return string(w.peek(f.span))
}

// entry reads a key and its value. A value that is not wanted may be long, so it is left unread.
func (w *wire) entry(pair field) (key string, value field) {
	value.kind = protowire.BytesType
	for f := range w.message(pair) {
		switch f.number {
		case 1:
			key = w.string(f)
		case 2:
			value = f
		}
	}
	return key, value
}

// varints yields the numbers in a span, which may hold one or a packed run.
func (w *wire) varints(run span) func(yield func(uint64) bool) {
	return func(yield func(uint64) bool) {
		for at, end := run.offset, run.offset+run.size; at < end && w.err == nil; {
			value, n := protowire.ConsumeVarint(w.peek(span{at, min(headBytes, end-at)}))
			if at += int64(n); n < 0 {
				w.fail(errCorrupted)
			} else if !yield(value) {
				return
			}
		}
	}
}
