package inspect

import (
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
)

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
