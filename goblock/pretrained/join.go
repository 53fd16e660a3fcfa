package pretrained

import (
	"io"
	"slices"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// joiner makes goblock's tensors from pieces of stored ones, in their own dtype. It reuses its memory, so its
// tensors are read one at a time. It remembers the last two that it read, which may hold all of a layer's experts.
type joiner struct {
	recent [2]loaded
	joined []byte
}

type loaded struct {
	stored *tensorfile.Tensor
	dtype  tensorfile.DType
	data   []byte
}

// join returns the pieces one above the other, and reads nothing yet.
func (j *joiner) join(pieces []piece, shape tensor.Shape) *tensorfile.Tensor {
	if whole := pieces[0].view(); len(pieces) == 1 && whole.Shape.Equal(shape) {
		return whole
	}
	dtype := pieces[0].stored.DType
	if slices.ContainsFunc(pieces, func(p piece) bool { return p.stored.DType != dtype }) {
		dtype = tensorfile.Float64 // which holds them all
	}
	rowBytes := shape.Len() / shape[0] * (dtype.Bits() / 8)
	return tensorfile.Encoded(dtype, shape, func() ([]byte, error) {
		j.joined = j.joined[:0]
		for _, p := range pieces {
			data, err := j.read(p, dtype)
			if err != nil {
				return nil, err
			}
			j.joined = append(j.joined, data[p.From*rowBytes:][:p.Rows*rowBytes]...)
		}
		return j.joined, nil
	})
}

// read returns all of the tensor that p is a piece of.
func (j *joiner) read(p piece, dtype tensorfile.DType) ([]byte, error) {
	for _, l := range j.recent {
		if l.stored == p.stored && l.dtype == dtype {
			return l.data, nil
		}
	}
	t := p.view().As(dtype)
	r, err := t.Reader()
	if err != nil {
		return nil, err
	}
	data := slices.Grow(j.recent[1].data[:0], int(t.Bytes()))[:t.Bytes()]
	j.recent[1] = loaded{}
	if _, err := io.ReadFull(r, data); err != nil {
		return nil, err
	}
	j.recent = [2]loaded{{p.stored, dtype, data}, j.recent[0]}
	return data, nil
}

// view returns the stored tensor with goblock's order of axes.
func (p piece) view() *tensorfile.Tensor {
	if p.Transposed {
		return p.stored.Transposed()
	}
	return p.stored
}
