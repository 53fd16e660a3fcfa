package family

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Names says where a family keeps each of our modules. Paths start from the base model, and the head's may start
// one level further out. The zero Names are our own.
type Names struct {
	model table
	// layers is the list of layers, and layer has the modules in one. There # stands for the number of an expert.
	layers string
	layer  table
	// encoderLayers and encoderLayer are the same for an encoder beside a decoder.
	encoderLayers string
	encoderLayer  table
}

// with returns the names with some of a layer's replaced.
func (n Names) with(changes table) Names {
	n.layer = maps.Clone(n.layer)
	maps.Copy(n.layer, changes)
	return n
}

// table gives the places that one of our modules may have. The first is that of a model in memory.
type table map[string][]place

// place is some modules whose rows, one above the other, are ours.
type place struct {
	modules []string
	// transposed matrices are stored as (inputs, outputs), as Conv1D's are.
	transposed bool
	// stacked is set when one parameter holds all the experts, along a first axis.
	stacked bool
	// byHead is set when each head's queries, keys and values lie together.
	byHead bool
	// Ours is run number part of parts equal runs of rows.
	part, parts int
}

func at(modules ...string) []place { return []place{{modules: modules}} }
func conv1D(module string) []place { return []place{{modules: []string{module}, transposed: true}} }

func byHead(module string) []place { return []place{{modules: []string{module}, byHead: true}} }

func half(module string, part int) []place {
	return []place{{modules: []string{module}, part: part, parts: 2}}
}

func stacked(parameter string, part, parts int) []place {
	return []place{{modules: []string{parameter}, stacked: true, part: part, parts: parts}}
}

// Weight is one of our weights, and the ways in which a family may store it.
type Weight struct {
	arch.Param
	Places [][]Piece
}

// InLayer reports whether the weight is one layer's own. A relative bias is shared by a stack.
func (w Weight) InLayer() bool { return w.Block != nil && w.Role != arch.RelativeBias }

// Place returns the first place whose first tensor is there or, with none, the last.
func (w Weight) Place(isThere func(name string) bool) (place []Piece) {
	for _, place = range w.Places {
		if isThere(place[0].Name) {
			break
		}
	}
	return place
}

// Piece is Rows rows of a stored tensor, starting at From. All of its axes but the last count as rows.
type Piece struct {
	Name string `json:"name"`
	// Module computes exactly these rows. It is empty if no module does.
	Module     string       `json:"-"`
	Shape      tensor.Shape `json:"-"`
	Transposed bool         `json:"transposed"`
	From       int          `json:"from"`
	Rows       int          `json:"rows"`
}

// Layer returns the family's path of a block.
func (n Names) Layer(b *arch.Block) string {
	path, _ := n.block(b)
	return path
}

func (n Names) block(b *arch.Block) (string, table) {
	if n.layers == "" {
		return b.Path, nil
	}
	number := b.Path[strings.LastIndex(b.Path, "."):]
	if n.encoderLayers != "" && !b.Decodes() {
		return n.encoderLayers + number, n.encoderLayer
	}
	return n.layers + number, n.layer
}

// Weights lists a model's weights, each with its places.
func (n Names) Weights(m *arch.Model) (weights []Weight) {
	for _, p := range m.Params() {
		w := Weight{Param: p}
		if n.layers == "" {
			w.Places = [][]Piece{{{Name: p.Path, Shape: p.Shape, Rows: p.Shape[0]}}}
		}
		cut := strings.LastIndexAny(p.Path, "._")
		ours, kind, scope, modules := p.Path[:cut], p.Path[cut+1:], "", n.model
		if w.InLayer() {
			ours = strings.TrimPrefix(ours, p.Block.Scope())
			scope, modules = n.block(p.Block)
		}
		for _, place := range modules[strings.Replace(ours, "."+strconv.Itoa(p.Expert-1)+".", ".#.", 1)] {
			w.Places = append(w.Places, place.pieces(p, scope, kind))
		}
		weights = append(weights, w)
	}
	return weights
}

func (at place) pieces(p arch.Param, scope, kind string) (pieces []Piece) {
	for i, module := range at.modules {
		module = arch.Join(scope, strings.Replace(module, "#", strconv.Itoa(p.Expert-1), 1))
		piece := Piece{Name: module + "." + kind, Module: module, Shape: slices.Clone(p.Shape), Rows: p.Shape[0]}
		if len(at.modules) > 1 {
			piece.Rows = p.Branch.Attention.Rows()[i]
		}
		piece.Shape[0], piece.From = piece.Rows*max(at.parts, 1), piece.Rows*at.part
		if at.parts > 0 {
			piece.Module = ""
		}
		if at.stacked {
			piece.Name, piece.From = module, piece.From+(p.Expert-1)*piece.Shape[0]
			piece.Shape = slices.Insert(piece.Shape, 0, p.Branch.Mixture.Router.Out)
		}
		if piece.Transposed = at.transposed && !p.Bias; piece.Transposed {
			slices.Reverse(piece.Shape)
		}
		pieces = append(pieces, piece)
	}
	if at.byHead {
		return splitByHead(pieces[0], p.Branch.Attention)
	}
	return pieces
}

// splitByHead takes every head's queries from a fused projection, then the keys and then the values.
func splitByHead(fused Piece, a *arch.Attention) (pieces []Piece) {
	for part := range 3 {
		for head := range a.Heads {
			fused.From, fused.Rows = (3*head+part)*a.HeadWidth, a.HeadWidth
			pieces = append(pieces, fused)
		}
	}
	return pieces
}

// ModernName respells the names from BERT's days in TensorFlow.
var ModernName = strings.NewReplacer("LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias").Replace
