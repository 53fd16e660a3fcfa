package pretrained

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// piece is one tensor that goblock reads: all of stored, or the index-th run of its shape in there,
// or zeros if nothing is stored.
type piece struct {
	stored *tensorfile.Tensor
	shape  tensor.Shape
	index  int
}

const (
	ourHead, ourTokens = "head.weight", "embed_tokens.weight"
	theirHead          = "lm_head."
	// maxProblems keeps the error about a wholly wrong file readable.
	maxProblems = 6
)

// matcher finds each of goblock's tensors in a file, and words its problems in the file's own names.
type matcher struct {
	description
	tensors      tensorfile.Tensors
	prefix, head string
	used         map[string]bool
	problems     []error
}

func (c *Checkpoint) match(d description) error {
	m := &matcher{description: d, tensors: tensorfile.Tensors{}, used: map[string]bool{}}
	for name, t := range c.file.Tensors {
		if modern := oldSpellings.Replace(name); c.file.Tensors[modern] == nil {
			name = modern
		}
		m.tensors[name] = t
	}
	if err := m.findPrefix(); err != nil {
		return err
	}
	// The weights have the last word on the head. Those of a bare model have no prefix.
	m.NoHead = (m.NoHead || m.Kind == goblock.GPT && !m.TieWeights && m.classes == nil && m.prefix == "") && m.tensors[m.head] == nil
	c.Config = m.Config
	parameters, err := goblock.Parameters(c.Config)
	if err != nil {
		return err
	}
	c.pieces = map[string]piece{}
	for _, whole := range parameters {
		if slices.Contains(c.Zeros, whole.Name) {
			c.pieces[whole.Name] = piece{shape: whole.Shape}
			continue
		}
		for _, p := range m.separate(whole) {
			c.pieces[p.Name] = m.find(p)
		}
	}
	// A second copy of a tied weight is handed on, for goblock to see that the two are equal.
	if tokens := c.pieces[ourTokens]; d.TieWeights && m.tensors[m.head] != nil {
		if head := m.take(m.head, tokens.shape); !tensorfile.SameStorage(head, tokens.stored) {
			c.pieces[ourHead] = piece{stored: head, shape: tokens.shape}
		}
	}
	c.Unused = m.leftOver()
	if more := len(m.problems) - maxProblems; more > 1 {
		m.problems = append(m.problems[:maxProblems], fmt.Errorf("and %d more", more))
	}
	return errors.Join(m.problems...)
}

// findPrefix finds what precedes the model's names, such as "transformer." or "module.bert.", and the head beside it.
func (m *matcher) findPrefix() error {
	mark := m.names.translate(ourName{layer: "0", module: "norm1", kind: "weight"})
	var prefixes []string
	for _, name := range m.tensors.Names() {
		if prefix, found := strings.CutSuffix(name, mark); found && (prefix == "" || strings.HasSuffix(prefix, ".")) {
			prefixes = append(prefixes, prefix)
		}
	}
	switch len(prefixes) {
	case 0:
		return fmt.Errorf("the weights are not those of config.json's model_type: no name ends in %s", mark)
	case 1:
	default:
		return fmt.Errorf("the weights hold %d models, under the prefixes %q", len(prefixes), prefixes)
	}
	m.prefix = prefixes[0]
	outside := m.prefix[:strings.LastIndex(strings.TrimSuffix(m.prefix, "."), ".")+1]
	if m.head = m.prefix + theirHead + "weight"; m.tensors[m.head] == nil {
		m.head = outside + theirHead + "weight"
	}
	return nil
}

// separate splits goblock's fused projection into q, k and v, for a family that stores them so.
func (m *matcher) separate(p goblock.Parameter) []goblock.Parameter {
	if !strings.Contains(p.Name, "in_proj_") || m.names.inLayer["self_attn.in_proj"] != "" {
		return []goblock.Parameter{p}
	}
	kvHeads := cmp.Or(m.KVHeads, m.Heads)
	width := p.Shape[0] / (m.Heads + 2*kvHeads)
	part := func(letter string, heads int) goblock.Parameter {
		return goblock.Parameter{
			Name:  strings.Replace(p.Name, "in_proj_", letter+"_proj.", 1),
			Shape: append(tensor.Shape{heads * width}, p.Shape[1:]...),
		}
	}
	return []goblock.Parameter{part("q", m.Heads), part("k", kvHeads), part("v", kvHeads)}
}

func (m *matcher) find(p goblock.Parameter) piece {
	name := parseName(p.Name)
	theirs, found := m.prefix+m.names.translate(name), piece{shape: p.Shape}
	stacked := m.prefix + m.names.layer(name.layer) + "mlp."
	switch {
	case p.Name == ourHead, p.Name == ourTokens && m.TieWeights && m.tensors[theirs] == nil && m.tensors[m.head] != nil:
		found.stored = m.take(m.head, p.Shape) // safetensors keeps just one of two tied names, and either will do
	case m.names.conv1D && name.layer != "" && len(p.Shape) == 2:
		if stored := m.take(theirs, tensor.Shape{p.Shape[1], p.Shape[0]}); stored != nil {
			found.stored = stored.Transposed()
		}
	case (name.expert != "" || name.module == "router") && m.tensors[stacked+"experts.down_proj"] != nil:
		return m.findStacked(stacked, name, p.Shape)
	default:
		found.stored = m.take(theirs, p.Shape)
	}
	return found
}

// findStacked reads the state dict of transformers 5, where two tensors hold all of a layer's experts.
func (m *matcher) findStacked(prefix string, name ourName, shape tensor.Shape) piece {
	expert, _ := strconv.Atoi(name.expert)
	switch name.module {
	case "router":
		return piece{stored: m.take(prefix+"gate.weight", shape), shape: shape}
	case "linear2":
		return piece{m.take(prefix+"experts.down_proj", append(tensor.Shape{m.Experts}, shape...)), shape, expert}
	}
	gateAndUp := m.take(prefix+"experts.gate_up_proj", tensor.Shape{m.Experts, 2 * m.FeedForward, m.DModel})
	if name.module == "linear_gate" {
		return piece{gateAndUp, shape, 2 * expert}
	}
	return piece{gateAndUp, shape, 2*expert + 1}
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
		inHead := m.Kind == goblock.GPT && strings.HasPrefix(name, strings.TrimSuffix(m.head, "weight"))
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
