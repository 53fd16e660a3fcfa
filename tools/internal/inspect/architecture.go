package inspect

import (
	"fmt"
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
}

func (a *Architecture) set(key string, value any) { a.Known = a.Known.With(key, value) }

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

// stack is a numbered list of layers, or one layer that is in no list.
type stack struct {
	*naming
	root    scope // what holds the list
	listed  bool
	layers  []holdings
	decoder *stack // the other half of an nn.Transformer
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

// readLayer reads a layer in the naming that explains most of its tensors.
func readLayer(layer scope) *stack {
	best := &stack{root: layer, layers: []holdings{nil}}
	for _, n := range namings {
		h := layer.find(n.inLayer)
		if h.of(arch.OutProjection) != nil && h.of(arch.Normaliser) != nil && h.of(arch.Down) != nil && len(h) > len(best.layers[0]) {
			best.naming, best.layers[0] = n, h
		}
	}
	return best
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
		if s.naming == torchNN && name == "encoder" && s.listed && other != nil && other.listed && other.crossAttends() {
			s.decoder, joined[other] = other, true
		}
	}
	return slices.DeleteFunc(stacks, func(s *stack) bool { return joined[s] })
}

func (s *stack) crossAttends() bool {
	return slices.ContainsFunc(s.layers[0], func(h held) bool { return h.Part == arch.CrossAttention })
}

func (s *stack) describe() Architecture {
	a, outside, layers := Architecture{Prefix: s.root.prefix}, s.root.find(s.outside), s.layers
	name, kind := s.identify(outside)
	a.Name = name
	a.set("layer", kind)
	s.describeLayer(&a)
	if s.listed {
		a.set("num_layers", len(s.layers))
		if parent, _ := s.root.outer(); s.decoder != nil {
			a.Prefix, layers = parent.prefix, slices.Concat(layers, s.decoder.layers)
			a.set("num_decoder_layers", len(s.decoder.layers))
		}
		a.set("final_norm", outside.where(func(h held) bool { return h.Path == "norm.weight" }).of(arch.Normaliser) != nil)
	}
	if tokens := outside.of(arch.TokenTable); tokens != nil && (kind == arch.GPT || kind == arch.BERT) {
		s.describeEmbeddings(&a, outside, kind)
	}
	if s.naming != torchNN {
		design := suite.ConfigOf(s.Design)
		a.set("norm_first", design.NormFirst)
		for _, key := range design.Differences(suite.ConfigOf(arch.Config{Kind: kind, FinalNorm: design.FinalNorm})) {
			a.set(key, design.Value(key))
		}
	}
	for _, h := range slices.Concat(layers...) {
		if !h.Bias && (h.Role == arch.InProjection || h.Role == arch.OutProjection) {
			a.AttentionValues += int64(h.stored.Shape.Len())
		}
	}
	a.Settings = a.Known.String()
	return a
}

func (s *stack) identify(outside holdings) (string, arch.Kind) {
	name, layer, list := "nn.TransformerEncoder", arch.EncoderLayer, arch.Encoder
	if s.crossAttends() {
		name, layer, list = "nn.TransformerDecoder", arch.DecoderLayer, arch.Decoder
	}
	switch {
	case s.naming != torchNN:
		return s.Name, s.Design.Kind
	case s.decoder != nil:
		return "nn.Transformer", arch.Transformer
	case !s.listed:
		return name + "Layer", layer
	case outside.of(arch.TypeTable) != nil && outside.of(arch.TokenTable) != nil:
		return "BERT on nn.TransformerEncoderLayer", arch.BERT
	case outside.of(arch.TokenTable) != nil && list == arch.Encoder:
		return "GPT on nn.TransformerEncoderLayer", arch.GPT
	}
	return name, list
}

func (s *stack) describeLayer(a *Architecture) {
	layer, ours := s.layers[0], s.naming == torchNN
	width, biased := layer.of(arch.Normaliser).Shape[0], layer.biased(arch.OutProjection)
	down := layer.where(func(h held) bool { return h.Role == arch.Down && !h.Bias })[0]
	a.set("d_model", width)
	if down.transposed {
		a.set("dim_feedforward", down.stored.Shape[0])
	}
	a.set("dim_feedforward", down.stored.Shape[len(down.stored.Shape)-1])
	a.set("bias", biased)

	unknown := func(applies bool, names ...string) {
		if applies {
			a.Unknown = append(a.Unknown, names...)
		}
	}
	a.Unknown = []string{"the number of heads"}
	switch in := layer.where(func(h held) bool { return h.Role == arch.InProjection && h.Part == arch.SelfAttention && !h.Bias }); {
	case len(in) == 3 && 0 < in[1].stored.Shape[0] && in[1].stored.Shape[0] < in[0].stored.Shape[0]:
		a.Unknown[0] += fmt.Sprintf(" (there are %d query heads to a key head)", in[0].stored.Shape[0]/in[1].stored.Shape[0])
	case len(in) == 1 && in[0].stored.Shape.Len() != 3*width*width:
		a.Unknown[0] += " (the fused projection shows that num_kv_heads or head_dim is set)"
	}
	unknown(ours, "norm order (pre or post)")
	unknown(layer.of(arch.Gate) == nil, "the activation")
	unknown(ours && !biased, "LayerNorm or RMSNorm")
	unknown(s.Design.RoPE != "", "rope_base", "context")
	unknown(true, "layer_norm_eps")
	unknown(ours, "batch_first", "dropout")
	if ours && layer.of(arch.Gate) != nil {
		a.set("activation", arch.SwiGLU)
	}
	if biased && !layer.biased(arch.Normaliser) {
		a.set("norm", "rms")
	}
	if scale := layer.of(arch.BranchFactor); scale != nil && scale.Shape.Len() == 1 {
		a.set("layer_scale", arch.Scalar)
	} else if scale != nil {
		a.set("layer_scale", arch.PerChannel)
	}
	if router := layer.of(arch.Router); router != nil {
		a.set("num_experts", router.Shape[0])
		unknown(true, "experts_per_token")
	}
}

func (s *stack) describeEmbeddings(a *Architecture, outside holdings, kind arch.Kind) {
	tokens := outside.of(arch.TokenTable)
	a.set("vocab_size", tokens.Shape[0])
	if positions := outside.of(arch.PositionTable); positions != nil {
		a.set("context", positions.Shape[0])
	} else if s.naming == torchNN {
		a.Unknown = append(a.Unknown, "how positions are encoded")
	}
	if types := outside.of(arch.TypeTable); types != nil {
		a.set("type_vocab_size", types.Shape[0])
	}
	if parent, _ := s.root.outer(); kind == arch.GPT {
		head := slices.Concat(outside, parent.find(s.outside)).of(arch.Logits)
		a.set("tie_weights", head == nil || tensorfile.SameStorage(head, tokens))
	}
}
