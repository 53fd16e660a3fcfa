package tensorfile

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// newView checks that a strided view lies inside its storage. The offset is in bytes, and strides in elements.
func newView(s *storage, dtype DType, offset int64, shape tensor.Shape, strides []int) (*Tensor, error) {
	if err := checkShape(shape); err != nil {
		return nil, err
	}
	if len(strides) != len(shape) {
		return nil, fmt.Errorf("a tensor of shape %v has %d strides", shape, len(strides))
	}
	t := &Tensor{DType: dtype, Shape: shape, storage: s, offset: offset}
	if shape.Len() == 0 {
		return t, nil
	}
	room := (s.size - offset) / int64(dtype.size())
	for axis, dense := range rowMajorStrides(shape) {
		if shape[axis] == 1 {
			strides[axis] = dense // never used, so PyTorch leaves anything there
			continue
		}
		if strides[axis] < 0 || int64(strides[axis]) > room/int64(shape[axis]-1) {
			room = 0
			break
		}
		room -= int64(strides[axis]) * int64(shape[axis]-1)
		if strides[axis] != dense {
			t.strides = strides
		}
	}
	if offset < 0 || room < 1 {
		return nil, fmt.Errorf("%s of shape %v at byte %d does not fit in its storage of %d bytes", dtype, shape, offset, s.size)
	}
	if s.deflated > 0 {
		t.unreadable = checkExpansion("in a compressed entry", max(s.size, t.Bytes()), s.deflated)
	} else {
		t.unreadable = checkExpansion("a broadcast view", t.Bytes(), t.end()-offset)
	}
	return t, nil
}

// end is the offset just past the last byte of storage that t uses.
func (t *Tensor) end() int64 {
	if t.strides == nil {
		return t.offset + t.Bytes()
	}
	span := 1
	for axis, size := range t.Shape {
		span += (size - 1) * t.strides[axis]
	}
	return t.offset + int64(span*t.DType.size())
}

// Overlap is a set of tensors that view one stretch of stored data.
type Overlap struct {
	Names    []string // sorted
	Elements int64    // how many stored elements they use between them
}

// Overlaps groups the tensors that share data: tied weights, or a tensor and its slices.
// A tensor that shares with none is a group of one, so the groups' Elements count each stored value once.
// The groups are in no particular order.
func (ts Tensors) Overlaps() []Overlap {
	var groups []Overlap
	byStorage := make(map[any][]namedView, len(ts))
	for name, t := range ts {
		t = t.uncast()
		var key any = t.storage
		if t.storage == nil || t.Shape.Len() == 0 {
			key = t
		}
		byStorage[key] = append(byStorage[key], namedView{name, t})
	}
	for _, views := range byStorage {
		slices.SortFunc(views, func(a, b namedView) int {
			return cmp.Or(cmp.Compare(a.offset, b.offset), slices.Compare(a.Shape, b.Shape), slices.Compare(a.strides, b.strides))
		})
		for len(views) > 0 {
			group := firstOverlap(views)
			groups, views = append(groups, group), views[len(group.Names):]
		}
	}
	return groups
}

type namedView struct {
	name string
	*Tensor
}

// firstOverlap takes views of one storage, in order, for as long as each starts before the others end.
func firstOverlap(views []namedView) Overlap {
	first := views[0].Tensor
	names, end, elements := []string{views[0].name}, first.end(), int64(first.Shape.Len())
	for i, view := range views[1:] {
		if view.Tensor != first && view.offset >= end {
			break
		}
		if !SameStorage(view.Tensor, views[i].Tensor) {
			elements += int64(view.Shape.Len())
		}
		names, end = append(names, view.name), max(end, view.end())
	}
	slices.Sort(names)
	if size := first.DType.size(); size > 0 {
		elements = min(elements, (end-first.offset)/int64(size))
	}
	return Overlap{Names: names, Elements: elements}
}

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
