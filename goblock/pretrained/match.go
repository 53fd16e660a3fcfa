package pretrained

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// piece is some rows of one of goblock's tensors.
type piece struct {
	family.Piece
	stored *tensorfile.Tensor
}

// maxProblems keeps the error about a wholly wrong file readable.
const maxProblems = 6

var (
	// buffers are saved by some versions of transformers, and follow from the configuration or are never read.
	buffers = regexp.MustCompile(`(^|\.)((attn|attention)\.(masked_)?bias|position_ids|token_type_ids|rotary_emb\.(inv_freq|cos_cached|sin_cached)|` +
		`EncDecAttention\.relative_attention_bias\.weight)$`)
	// heads sit on top of the model, and change nothing that it computes.
	heads = regexp.MustCompile(`^(pooler|cls|classifier|qa_outputs|score|multiple_choice_head|classification_head)\.`)
)

// matcher finds each of goblock's tensors in a file, and words its problems in the file's own names.
type matcher struct {
	family.Description
	tensors tensorfile.Tensors
	// prefix precedes the model's names. head is the whole name of the head's matrix, if the model may have one.
	prefix, outside, head string
	used                  map[string]bool
	problems              []error
}

func (c *Checkpoint) match() error {
	m := &matcher{Description: *c.described, tensors: tensorfile.Tensors{}, used: map[string]bool{}}
	for name, t := range c.file.Tensors {
		if modern := family.ModernName(name); c.file.Tensors[modern] == nil {
			name = modern
		}
		m.tensors[name] = t
	}
	if err := m.findPrefix(); err != nil {
		return err
	}
	// The weights have the last word on the head. Those of a bare model have no prefix.
	m.NoHead = (m.NoHead || m.Kind == arch.GPT && !m.TieWeights && m.Classes == nil && m.prefix == "") && m.tensors[m.head] == nil
	m.TieWeights = m.TieWeights || m.HeadIsOptional && !m.NoHead && m.tensors[m.head] == nil
	c.Config, c.pieces = m.Config, map[string][]piece{}
	for _, w := range m.Weights() {
		for _, p := range w.Place(func(name string) bool { return m.tensors[m.prefix+name] != nil }) {
			name := m.prefix + p.Name
			if w.Role == arch.Logits && m.tensors[name] == nil {
				name = m.outside + p.Name
			}
			if w.Role == arch.TokenTable {
				names := m.tokenNames(w)
				for _, name = range names {
					c.tied = append(c.tied, m.take(name, p.Shape))
				}
			}
			c.pieces[w.Path] = append(c.pieces[w.Path], piece{p, m.take(name, p.Shape)})
		}
	}
	c.Unused = m.leftOver()
	if more := len(m.problems) - maxProblems; more > 1 {
		m.problems = append(m.problems[:maxProblems], fmt.Errorf("and %d more", more))
	}
	return errors.Join(m.problems...)
}

// tokenNames returns the names under which the table of tokens is stored. Of tied names safetensors keeps just one,
// and any will do. With none stored, it is the name to report as missing.
func (m *matcher) tokenNames(tokens family.Weight) (names []string) {
	for _, place := range tokens.Places {
		names = append(names, m.prefix+place[0].Name)
	}
	usual := names[0]
	if m.TieWeights {
		names = append(names, m.head)
	}
	if names = slices.DeleteFunc(names, func(name string) bool { return m.tensors[name] == nil }); len(names) == 0 {
		return []string{usual}
	}
	return names
}

// findPrefix finds what precedes the model's names, such as "transformer." or "module.bert.", and the head beside it.
func (m *matcher) findPrefix() error {
	untied := m.Config
	untied.TieWeights, untied.NoHead = false, false
	weights := m.Family.Names.Weights(untied.Model())
	mark := weights[slices.IndexFunc(weights, func(w family.Weight) bool { return w.Block != nil && w.Role == arch.Normaliser })].Places[0][0].Name
	var prefixes []string
	for _, name := range m.tensors.Names() {
		if prefix, found := strings.CutSuffix(name, mark); found && (prefix == "" || strings.HasSuffix(prefix, ".")) {
			prefixes = append(prefixes, prefix)
		}
	}
	if len(prefixes) == 0 {
		return fmt.Errorf("the weights are not those of config.json's model_type: no name ends in %s", mark)
	} else if len(prefixes) > 1 {
		return fmt.Errorf("the weights hold %d models, under the prefixes %q", len(prefixes), prefixes)
	}
	m.prefix = prefixes[0]
	m.outside = m.prefix[:strings.LastIndex(strings.TrimSuffix(m.prefix, "."), ".")+1]
	if i := slices.IndexFunc(weights, func(w family.Weight) bool { return w.Role == arch.Logits }); i >= 0 {
		if m.head = m.prefix + weights[i].Places[0][0].Name; m.tensors[m.head] == nil {
			m.head = m.outside + weights[i].Places[0][0].Name
		}
	}
	return nil
}

// take returns the named tensor, or notes what is wrong with it.
func (m *matcher) take(name string, shape tensor.Shape) *tensorfile.Tensor {
	t, again := m.tensors[name], m.used[name]
	m.used[name] = true
	switch {
	case again:
	case t == nil:
		m.problems = append(m.problems, fmt.Errorf("%q is missing: config.json calls for it with shape %v", name, shape))
	case !t.DType.IsFloat() || t.DType.Bits() < 16:
		m.problems = append(m.problems, fmt.Errorf("%q is stored as %s: goblock does not implement quantised weights", name, t.DType))
	case !t.Shape.Equal(shape):
		m.problems = append(m.problems, fmt.Errorf("%q has shape %v, and config.json calls for %v", name, t.Shape, shape))
	}
	return t
}

// leftOver returns the heads, and notes any other tensor that nothing took.
func (m *matcher) leftOver() tensorfile.Tensors {
	unused := tensorfile.Tensors{}
	for _, name := range slices.SortedFunc(maps.Keys(m.tensors), tensorfile.CompareNames) {
		inner, inside := strings.CutPrefix(name, m.prefix)
		inHead := m.head != "" && strings.HasPrefix(name, strings.TrimSuffix(m.head, "weight"))
		switch {
		case m.used[name] || buffers.MatchString(name) || m.tensors[name].Incidental():
		case !inHead && (!inside || heads.MatchString(inner)):
			unused[name] = m.tensors[name]
		default:
			m.problems = append(m.problems, fmt.Errorf("%q has no place in the model that config.json describes", name))
		}
	}
	return unused
}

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
