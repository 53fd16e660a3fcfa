package inspect

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Architecture is a layer, a stack or a model that the names and shapes fit.
type Architecture struct {
	Name   string `json:"name"`
	Prefix string `json:"prefix"` // what precedes its names in the file
	// Settings is what the weights tell, in the form that --set takes. Unknown is what no state dict can tell.
	Settings string   `json:"settings"`
	Unknown  []string `json:"unknown"`

	// Known is Settings as values. AttentionValues counts those in the matrices of every attention.
	Known           suite.Settings `json:"-"`
	AttentionValues int64          `json:"-"`
	// Gated says that the feed-forward network has a gate, whose activation may be unknown.
	Gated bool `json:"-"`
}

func (a *Architecture) set(key string, value any) { a.Known = a.Known.With(key, value) }

func (a *Architecture) unknown(applies bool, names ...string) {
	if applies {
		a.Unknown = append(a.Unknown, names...)
	}
}

// scope is the tensors under a prefix.
type scope struct {
	tensors tensorfile.Tensors
	prefix  string
}

// outer goes up one level, and also returns the name of the level that it left.
func (s scope) outer() (scope, string) {
	inner := strings.TrimSuffix(s.prefix, ".")
	cut := strings.LastIndex(inner, ".") + 1
	return scope{s.tensors, inner[:cut]}, inner[cut:]
}

// held is a tensor of the file, as a piece of a weight.
type held struct {
	arch.Param
	transposed bool
	stored     *tensorfile.Tensor
}

type holdings []held

// find returns those of the weights that are there.
func (s scope) find(weights []family.Weight) (found holdings) {
	for _, w := range weights {
		for _, p := range w.Place(func(name string) bool { return s.tensors[s.prefix+name] != nil }) {
			t := s.tensors[s.prefix+p.Name]
			if t != nil && len(t.Shape) > 0 && !slices.ContainsFunc(found, func(h held) bool { return h.stored == t && h.Role == w.Role }) {
				found = append(found, held{w.Param, p.Transposed, t})
			}
		}
	}
	return found
}

func (h holdings) where(keep func(held) bool) holdings {
	return slices.DeleteFunc(slices.Clone(h), func(one held) bool { return !keep(one) })
}

// of returns the first tensor with that role, other than a bias, or nil.
func (h holdings) of(role arch.Role) *tensorfile.Tensor {
	if i := slices.IndexFunc(h, func(one held) bool { return one.Role == role && !one.Bias }); i >= 0 {
		return h[i].stored
	}
	return nil
}

func (h holdings) biased(role arch.Role) bool {
	return slices.ContainsFunc(h, func(one held) bool { return one.Role == role && one.Bias })
}

// biases returns the parts that have a bias, as the key biases names them.
func (h holdings) biases() (parts []string) {
	for i, role := range []arch.Role{arch.InProjection, arch.OutProjection, arch.Up, arch.Down, arch.Normaliser, arch.Logits} {
		if h.biased(role) {
			parts = append(parts, arch.Biased[i])
		}
	}
	return parts
}

// stack is a numbered list of layers, or one layer that is in no list.
type stack struct {
	*naming
	root    scope // what holds the list
	listed  bool
	layers  []holdings
	decoder *stack // the other half of an encoder and a decoder
	// alike names the other designs that have the very same weights.
	alike []string
}

func recognise(stored tensorfile.Tensors) (found []Architecture) {
	tensors, prefixes := tensorfile.Tensors{}, map[string]bool{}
	for name, t := range stored {
		tensors[family.ModernName(name)] = t
	}
	for _, n := range namings {
		mark := n.inLayer[slices.IndexFunc(n.inLayer, func(w family.Weight) bool { return w.Role == arch.OutProjection })].Places[0][0].Name
		for name := range tensors {
			if prefix, matches := strings.CutSuffix(name, mark); matches && (prefix == "" || strings.HasSuffix(prefix, ".")) {
				prefixes[prefix] = true
			}
		}
	}
	var stacks []*stack
	lists := map[string]*stack{}
	for _, prefix := range slices.SortedFunc(maps.Keys(prefixes), tensorfile.CompareNames) {
		s := readLayer(scope{tensors, prefix})
		switch list, index := s.root.outer(); {
		case s.naming == nil:
		case !isNumber(index):
			stacks = append(stacks, s)
		case lists[list.prefix] != nil:
			lists[list.prefix].layers = append(lists[list.prefix].layers, s.layers...)
		default:
			s.root, _ = list.outer()
			if root, usual := strings.CutSuffix("."+list.prefix, "."+s.list); usual {
				s.root.prefix = strings.TrimPrefix(root+".", ".")
			}
			s.listed, lists[list.prefix], stacks = true, s, append(stacks, s)
		}
	}
	for _, s := range pairHalves(stacks) {
		found = append(found, s.describe())
	}
	return found
}

// readLayer reads a layer in the naming that explains most of its tensors, and then asks for fewest others.
func readLayer(layer scope) *stack {
	best := &stack{root: layer, layers: []holdings{nil}}
	for _, n := range namings {
		h := layer.find(n.inLayer)
		if h.of(arch.OutProjection) == nil || h.of(arch.Down) == nil || h.of(arch.Normaliser) == nil && n != torchNN {
			continue
		}
		order := len(h) - len(best.layers[0])
		if order == 0 {
			order = cmp.Or(len(best.inLayer)-len(n.inLayer), n.fitsBiases(h)-best.fitsBiases(h))
		}
		if order > 0 {
			best.naming, best.layers[0], best.alike = n, h, nil
		} else if order == 0 {
			best.alike = append(best.alike, n.Name)
		}
	}
	return best
}

// fitsBiases is 1 if the family always has the very biases of a layer, -1 if it always has others, and else 0.
func (n *naming) fitsBiases(layer holdings) int {
	switch strings.TrimSuffix(n.Design.Biases, "+head") {
	case "":
		return 0
	case strings.Join(layer.biases(), "+"):
		return 1
	}
	return -1
}

// pairHalves joins the stacks "encoder" and "decoder" of one parent, as in nn.Transformer.
func pairHalves(stacks []*stack) []*stack {
	byRoot := map[string]*stack{}
	for _, s := range stacks {
		byRoot[s.root.prefix] = s
	}
	joined := map[*stack]bool{}
	for _, s := range stacks {
		parent, name := s.root.outer()
		other := byRoot[parent.prefix+"decoder."]
		if name == "encoder" && s.listed && other != nil && other.Family == s.Family && other.listed && other.crossAttends() {
			s.decoder, joined[other] = other, true
		}
	}
	return slices.DeleteFunc(stacks, func(s *stack) bool { return joined[s] })
}

func (s *stack) crossAttends() bool {
	return slices.ContainsFunc(s.layers[0], func(h held) bool { return h.Part == arch.CrossAttention })
}

// naming holds every weight that a family may have with one kind of layer. Those of a layer are named from that layer.
type naming struct {
	*family.Family
	list             string // the path of the list of layers, from its stack
	inLayer, outside []family.Weight
}

var (
	torchNN = ourNaming()
	namings = allNamings()
)

func allNamings() []*naming {
	all := []*naming{torchNN}
	for _, f := range family.All {
		for stack := range f.Design.Model().Stacks() {
			n := &naming{Family: f}
			n.add(f.Design, stack)
			all = append(all, n)
		}
	}
	return all
}

// add lists the weights of a design and one of its stacks, with all that a setting can switch on.
func (n *naming) add(c arch.Config, stack int) {
	c.DModel, c.Heads, c.Layers, c.TokenTypes, c.Biases, c.QKNorm = 2, 1, 1, 1, strings.Join(arch.Biased, "+"), "head"
	for c.Experts = range 2 {
		m := c.Model()
		s := m.Stacks()[stack]
		layer := n.Names.Layer(&s.Blocks[0])
		n.list = strings.TrimPrefix(strings.TrimSuffix(layer, "0"), s.Path+".")
		for _, w := range n.Names.Weights(m) {
			known := slices.ContainsFunc(n.inLayer, func(other family.Weight) bool { return other.Path == w.Path })
			if !w.InLayer() {
				n.outside = append(n.outside, w)
			} else if w.Block == &s.Blocks[0] && w.Places != nil && !known {
				for _, place := range w.Places {
					for i := range place {
						place[i].Name = strings.TrimPrefix(place[i].Name, layer+".")
					}
				}
				n.inLayer = append(n.inLayer, w)
			}
		}
	}
}
