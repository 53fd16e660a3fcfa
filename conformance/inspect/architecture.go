package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Architecture is a layer, a stack or a model that the names and shapes fit.
type Architecture struct {
	Name   string `json:"name"`
	Prefix string `json:"prefix"` // what precedes its names in the file
	// Settings is what the weights tell, in the form that --set takes. Unknown is what no state dict can tell.
	Settings string   `json:"settings"`
	Unknown  []string `json:"unknown"`
}

// scope is the tensors under a prefix.
type scope struct {
	tensors tensorfile.Tensors
	prefix  string
}

// find returns the first of the names that is there, or nil.
func (s scope) find(names ...string) *tensorfile.Tensor {
	for _, name := range names {
		if t := s.tensors[s.prefix+name]; t != nil && name != "" && len(t.Shape) > 0 {
			return t
		}
	}
	return nil
}

// outer goes up one level, and also returns the name of the level that it left.
func (s scope) outer() (scope, string) {
	inner := strings.TrimSuffix(s.prefix, ".")
	cut := strings.LastIndex(inner, ".") + 1
	return scope{s.tensors, inner[:cut]}, inner[cut:]
}

// stack is a numbered list of layers, or one layer that is in no list.
type stack struct {
	*family
	first, root scope // its first layer, and what holds the list
	listed      bool
	layers      int
	decoder     *stack // the other half of an nn.Transformer
}

func recognise(tensors tensorfile.Tensors) []Architecture {
	var found []Architecture
	for _, f := range families {
		for _, s := range pairHalves(f.findStacks(tensors)) {
			found = append(found, s.describe())
		}
	}
	return found
}

func (f *family) findStacks(tensors tensorfile.Tensors) (stacks []*stack) {
	var prefixes []string
	for name := range tensors {
		if prefix, matches := strings.CutSuffix(name, f.attention); matches && (prefix == "" || strings.HasSuffix(prefix, ".")) {
			prefixes = append(prefixes, prefix)
		}
	}
	slices.SortFunc(prefixes, tensorfile.CompareNames)
	lists := map[string]*stack{}
	for _, prefix := range prefixes {
		layer := scope{tensors, prefix}
		if layer.find(f.norm...) == nil || layer.find(f.feedForward...) == nil {
			continue
		}
		list, index := layer.outer()
		if !isNumber(index) {
			stacks = append(stacks, &stack{family: f, first: layer, root: layer, layers: 1})
			continue
		}
		if lists[list.prefix] == nil {
			root, _ := list.outer()
			lists[list.prefix] = &stack{family: f, first: layer, root: root, listed: true}
			stacks = append(stacks, lists[list.prefix])
		}
		lists[list.prefix].layers++
	}
	return stacks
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
		if s.family == torchNN && name == "encoder" && s.listed && other != nil && other.listed && other.crossAttends() {
			s.decoder, joined[other] = other, true
		}
	}
	return slices.DeleteFunc(stacks, func(s *stack) bool { return joined[s] })
}

func (s *stack) crossAttends() bool { return s.first.find("multihead_attn.out_proj.weight") != nil }

// description collects an Architecture's settings.
type description struct {
	Architecture
	settings []string
}

func (d *description) set(key string, value any) {
	d.settings = append(d.settings, fmt.Sprintf("%s=%v", key, value))
}

func (s *stack) describe() Architecture {
	model := s.root
	if parent, name := model.outer(); s.decoder != nil || s.layer == "bert" && name == "encoder" {
		model = parent
	}
	name, layer := s.identify(model)
	d := &description{Architecture: Architecture{Name: name, Prefix: model.prefix}}
	d.set("layer", layer)
	s.describeLayer(d)
	if s.listed {
		d.set("num_layers", s.layers)
		if s.decoder != nil {
			d.set("num_decoder_layers", s.decoder.layers)
		}
		d.set("final_norm", s.root.find(s.finalNorm) != nil)
	}
	if layer == "gpt" || layer == "bert" {
		s.describeEmbeddings(d, model, layer)
	}
	if s.settings != "" {
		d.settings = append(d.settings, s.settings)
	}
	d.Settings = strings.Join(d.settings, ",")
	return d.Architecture
}

func (s *stack) identify(model scope) (name, layer string) {
	kind := "Encoder"
	if s.crossAttends() {
		kind = "Decoder"
	}
	switch {
	case s.family != torchNN && s.first.find(s.router...) != nil:
		return s.name + " with a mixture of experts (as Mixtral)", s.layer
	case s.family != torchNN:
		return s.name, s.layer
	case s.decoder != nil:
		return "nn.Transformer", "transformer"
	case !s.listed:
		return "nn.Transformer" + kind + "Layer", strings.ToLower(kind)
	case model.find(s.types) != nil && model.find(s.tokens) != nil:
		return "BERT on nn.TransformerEncoderLayer", "bert"
	case model.find(s.tokens) != nil && kind == "Encoder":
		return "GPT on nn.TransformerEncoderLayer", "gpt"
	}
	return "nn.Transformer" + kind, strings.ToLower(kind) + "_stack"
}

func (s *stack) describeLayer(d *description) {
	width := s.first.find(s.norm...).Shape[0]
	d.set("d_model", width)
	// The hidden size is the axis that is not d_model: GPT-2 stores its matrices transposed, and fused experts end in it.
	projection := s.first.find(s.feedForward...).Shape
	if projection[0] == width || len(projection) > 2 {
		d.set("dim_feedforward", projection[len(projection)-1])
	} else {
		d.set("dim_feedforward", projection[0])
	}
	hasBias := s.first.find(strings.TrimSuffix(s.attention, "weight")+"bias") != nil
	d.set("bias", hasBias)

	d.Unknown = slices.Clone(s.unknown)
	if s.family == torchNN {
		s.describeVariants(d, width, hasBias)
	}
	if query, key := s.first.find(s.query), s.first.find(s.key); query != nil && key != nil && 0 < key.Shape[0] && key.Shape[0] < query.Shape[0] {
		d.Unknown[0] += fmt.Sprintf(" (there are %d query heads to a key head)", query.Shape[0]/key.Shape[0])
	}
	if router := s.first.find(s.router...); router != nil {
		d.set("num_experts", router.Shape[0])
		d.Unknown = append(d.Unknown, "experts_per_token")
	}
}

// describeVariants reads what goblock's names add to torch.nn's.
func (s *stack) describeVariants(d *description, width int, hasBias bool) {
	d.Unknown = []string{unknownHeads, unknownOrder}
	if fused := s.first.find("self_attn.in_proj_weight"); fused != nil && fused.Shape[0] != 3*width {
		d.Unknown[0] += " (in_proj_weight shows that num_kv_heads or head_dim is set)"
	}
	if s.first.find(s.gate...) != nil {
		d.set("activation", "swiglu")
	} else {
		d.Unknown = append(d.Unknown, unknownActivation)
	}
	if !hasBias {
		d.Unknown = append(d.Unknown, "LayerNorm or RMSNorm")
	} else if s.first.find("norm1.bias") == nil {
		d.set("norm", "rms")
	}
	if scale := s.first.find("scale1.weight"); scale != nil && scale.Shape.Len() == 1 {
		d.set("layer_scale", "scalar")
	} else if scale != nil {
		d.set("layer_scale", "channel")
	}
	d.Unknown = append(d.Unknown, unknownEps, "batch_first", "dropout")
}

func (s *stack) describeEmbeddings(d *description, model scope, layer string) {
	tokens := model.find(s.tokens)
	if tokens == nil {
		return
	}
	d.set("vocab_size", tokens.Shape[0])
	if positions := model.find(s.positions); positions != nil {
		d.set("context", positions.Shape[0])
	} else if s.family == torchNN {
		d.Unknown = append(d.Unknown, "how positions are encoded")
	}
	if types := model.find(s.types); types != nil {
		d.set("type_vocab_size", types.Shape[0])
	}
	if layer != "gpt" {
		return
	}
	head := model.find(s.head...)
	if parent, _ := model.outer(); head == nil {
		head = parent.find(s.head...)
	}
	d.set("tie_weights", head == nil || tensorfile.SameStorage(head, tokens))
}
