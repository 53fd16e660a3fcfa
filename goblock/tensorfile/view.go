package tensorfile

import (
	"cmp"
	"fmt"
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
