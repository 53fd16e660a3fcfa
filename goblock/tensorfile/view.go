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
func (ts Tensors) Overlaps() []Overlap {
	var groups []Overlap
	byStorage := map[any][]string{}
	for name, t := range ts {
		if t = t.uncast(); t.storage == nil || t.Bytes() == 0 {
			byStorage[t] = append(byStorage[t], name)
		} else {
			byStorage[t.storage] = append(byStorage[t.storage], name)
		}
	}
	for _, names := range byStorage {
		slices.SortFunc(names, func(a, b string) int { return compareViews(ts[a].uncast(), ts[b].uncast()) })
		for len(names) > 0 {
			group := ts.firstOverlap(names)
			groups, names = append(groups, group), names[len(group.Names):]
		}
	}
	slices.SortFunc(groups, func(a, b Overlap) int { return cmp.Compare(a.Names[0], b.Names[0]) })
	return groups
}

func compareViews(a, b *Tensor) int {
	return cmp.Or(cmp.Compare(a.offset, b.offset), slices.Compare(a.Shape, b.Shape), slices.Compare(a.strides, b.strides))
}

// firstOverlap takes views of one storage, in order, for as long as each starts before the others end.
func (ts Tensors) firstOverlap(names []string) Overlap {
	first := ts[names[0]].uncast()
	last, end, elements, count := first, first.end(), int64(first.Shape.Len()), 1
	for _, name := range names[1:] {
		t := ts[name].uncast()
		if t != first && t.offset >= end {
			break
		}
		if !SameStorage(t, last) {
			elements += int64(t.Shape.Len())
		}
		last, end, count = t, max(end, t.end()), count+1
	}
	if size := first.DType.size(); size > 0 {
		elements = min(elements, (end-first.offset)/int64(size))
	}
	return Overlap{Names: slices.Sorted(slices.Values(names[:count])), Elements: elements}
}
