package inspect

import (
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
)

// naming holds every weight that a model of one family may have. Those of a layer are named from that layer.
type naming struct {
	*family.Family
	list             string // the path of the list of layers
	inLayer, outside []family.Weight
}

var (
	torchNN = namingOf(&family.Family{Design: arch.Config{Kind: arch.BERT, FinalNorm: true, Activation: arch.SwiGLU, LayerScale: arch.Scalar}}, arch.GPT, arch.Decoder)
	namings = func() []*naming {
		all := []*naming{torchNN}
		for _, f := range family.All {
			all = append(all, namingOf(f))
		}
		return all
	}()
)

// namingOf lists the weights of the family's design and of any other kinds, with biases, and with experts and without.
func namingOf(f *family.Family, kinds ...arch.Kind) *naming {
	n, c := &naming{Family: f}, f.Design
	c.DModel, c.Heads, c.Layers, c.TokenTypes, c.NoBias = 2, 1, 1, 1, false
	for _, c.Kind = range append(kinds, c.Kind) {
		for c.Experts = range 2 {
			m := c.Model()
			layer := f.Names.Layer(&m.Body.Blocks[0])
			n.list = strings.TrimSuffix(layer, "0")
			for _, w := range f.Names.Weights(m) {
				if w.Block == nil {
					n.outside = append(n.outside, w)
					continue
				}
				for _, place := range w.Places {
					for i := range place {
						place[i].Name = strings.TrimPrefix(place[i].Name, layer+".")
					}
				}
				if !slices.ContainsFunc(n.inLayer, func(other family.Weight) bool { return other.Path == w.Path }) {
					n.inLayer = append(n.inLayer, w)
				}
			}
		}
	}
	return n
}
