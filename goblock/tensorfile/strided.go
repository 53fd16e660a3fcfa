package tensorfile

import (
	"fmt"
	"io"
	"slices"

	"github.com/torchparity/torchparity/goblock/tensor"
)

const (
	// stridedBlockBytes of a view are put in row-major order at a time. A larger block needs fewer, longer reads.
	stridedBlockBytes = 16 << 20
	// A gap between wanted bytes is read through, up to this size, as that is cheaper than another read.
	cheapGapBytes = 4 << 10
)

func rowMajorStrides(shape tensor.Shape) []int {
	strides := make([]int, len(shape))
	step := 1
	for axis, size := range slices.Backward(shape) {
		strides[axis] = step
		step *= size
	}
	return strides
}

// box is a rectangular part of a view. Its axes step through the storage and through the row-major result.
type box struct {
	from, to int // the first element's position in each
	axes     []axis
}

type axis struct{ size, from, to int }

// extent returns how many elements the box has, and how long a stretch of the storage they lie in.
func (b box) extent() (elements, span int) {
	elements, span = 1, 1
	for _, a := range b.axes {
		elements *= a.size
		span += (a.size - 1) * a.from
	}
	return elements, span
}

// gatherer copies boxes out of a storage.
type gatherer struct {
	source io.ReaderAt
	offset int64
	size   int // of an element
	window []byte
}

func (t *Tensor) stridedReader() (io.Reader, error) {
	size := t.DType.size()
	if size == 0 {
		return nil, fmt.Errorf("%s elements are packed, and cannot be reordered", t.DType)
	}
	source, err := t.storage.random()
	if err != nil {
		return nil, err
	}
	g := gatherer{source: source, offset: t.offset, size: size, window: make([]byte, min(t.storage.size, chunkBytes))}
	dense := rowMajorStrides(t.Shape)
	done := 0
	return newBlockReader(t.Bytes(), stridedBlockBytes, func(block []byte) ([]byte, error) {
		// The next box is as many whole slices as fit, along the outermost axis of which one does.
		room := len(block) / size
		next := box{}
		for i, index := range t.Shape.Index(done) {
			next.from += index * t.strides[i]
			switch {
			case next.axes != nil:
				next.axes = append(next.axes, axis{t.Shape[i], t.strides[i], dense[i]})
			case dense[i] <= room && done%dense[i] == 0:
				next.axes = []axis{{min(t.Shape[i]-index, room/dense[i]), t.strides[i], dense[i]}}
			}
		}
		elements, _ := next.extent()
		done += elements
		block = block[:elements*size]
		err := g.gather(block, next)
		if t.storage.bigEndian {
			swapBytes(block, t.DType)
		}
		return block, err
	}), nil
}

// gather halves a box along its widest stride until one read covers it without much waste.
func (g *gatherer) gather(dst []byte, b box) error {
	elements, span := b.extent()
	if span*g.size <= len(g.window) && (span-2*elements)*g.size <= cheapGapBytes {
		window := g.window[:span*g.size]
		if err := readAt(g.source, window, g.offset+int64(b.from*g.size)); err != nil {
			return err
		}
		scatterBytes(dst[b.to*g.size:], window, b.axes, g.size)
		return nil
	}
	var widest *axis
	for i := range b.axes {
		if a := &b.axes[i]; a.size > 1 && (widest == nil || a.from > widest.from) {
			widest = a
		}
	}
	size := widest.size
	defer func() { widest.size = size }()
	widest.size = size / 2
	if err := g.gather(dst, b); err != nil {
		return err
	}
	widest.size = size - size/2
	return g.gather(dst, box{b.from + size/2*widest.from, b.to + size/2*widest.to, b.axes})
}

func scatterBytes(dst, src []byte, axes []axis, size int) {
	switch size {
	case 1:
		scatter(dst, src, axes)
	case 2:
		scatter(viewAs[uint16](dst), viewAs[uint16](src), axes)
	case 4:
		scatter(viewAs[uint32](dst), viewAs[uint32](src), axes)
	case 8:
		scatter(viewAs[uint64](dst), viewAs[uint64](src), axes)
	default:
		scatter(viewAs[[2]uint64](dst), viewAs[[2]uint64](src), axes)
	}
}

func scatter[T any](dst, src []T, axes []axis) {
	for len(axes) > 1 && axes[len(axes)-1].size == 1 {
		axes = axes[:len(axes)-1]
	}
	a := axes[0]
	if len(axes) == 1 {
		for i := range a.size {
			dst[i*a.to] = src[i*a.from]
		}
		return
	}
	for i := range a.size {
		scatter(dst[i*a.to:], src[i*a.from:], axes[1:])
	}
}
