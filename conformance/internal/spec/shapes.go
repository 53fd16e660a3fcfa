package spec

import (
	"fmt"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Layer is one layer of a configuration.
type Layer struct {
	Scope   string // the prefix of its weights
	Decoder bool
}

// Layers lists a configuration's layers in the order that they run.
func Layers(c suite.Config) []Layer {
	if c.IsLayer() {
		return []Layer{{Decoder: c.HasCrossAttention()}}
	}
	var layers []Layer
	stack := func(prefix string, depth int, decoder bool) {
		for index := range depth {
			layers = append(layers, Layer{fmt.Sprintf("%slayers.%d.", prefix, index), decoder})
		}
	}
	if c.Layer == suite.Transformer {
		stack("encoder.", c.NumLayers, false)
		stack("decoder.", c.DecoderLayers(), true)
	} else {
		stack("", c.NumLayers, c.HasCrossAttention())
	}
	return layers
}

// Attentions returns the names of the layer's attentions.
func (l Layer) Attentions() []string {
	if l.Decoder {
		return []string{"self_attn", "multihead_attn"}
	}
	return []string{"self_attn"}
}

// Shapes returns the shape of every weight of a configuration. A tied weight is there once.
func Shapes(c suite.Config) map[string]tensor.Shape {
	s := shapes{c, map[string]tensor.Shape{}}
	for _, layer := range Layers(c) {
		s.layer(layer)
	}
	if c.FinalNorm && c.Layer == suite.Transformer {
		s.norm("encoder.norm")
		s.norm("decoder.norm")
	} else if c.FinalNorm {
		s.norm("norm")
	}
	if c.IsModel() {
		s.byName["embed_tokens.weight"] = tensor.Shape{c.VocabSize, c.DModel}
		if c.Positions == "" {
			s.byName["embed_positions.weight"] = tensor.Shape{c.Context, c.DModel}
		}
	}
	if c.Layer == suite.BERT {
		s.byName["embed_types.weight"] = tensor.Shape{c.TypeVocabSize, c.DModel}
		s.norm("embed_norm")
	} else if c.Layer == suite.GPT && !c.TieWeights {
		s.byName["head.weight"] = tensor.Shape{c.VocabSize, c.DModel}
	}
	return s.byName
}

// Parameters counts a configuration's parameters.
func Parameters(c suite.Config) int {
	total := 0
	for _, shape := range Shapes(c) {
		total += shape.Len()
	}
	return total
}

type shapes struct {
	suite.Config
	byName map[string]tensor.Shape
}

func (s shapes) layer(layer Layer) {
	for _, name := range layer.Attentions() {
		s.linear(layer.Scope+name+".in_proj_", (s.NHead+2*s.KVHeads())*s.HeadWidth(), s.DModel)
		s.linear(layer.Scope+name+".out_proj.", s.DModel, s.NHead*s.HeadWidth())
	}
	if s.NumExperts == 0 {
		s.perceptron(layer.Scope)
	} else {
		s.byName[layer.Scope+"router.weight"] = tensor.Shape{s.NumExperts, s.DModel}
	}
	for expert := range s.NumExperts {
		s.perceptron(fmt.Sprintf("%sexperts.%d.", layer.Scope, expert))
	}
	for _, names := range numbered[:len(layer.Attentions())+1] {
		s.norm(layer.Scope + names.norm)
		switch s.LayerScale {
		case "channel":
			s.byName[layer.Scope+names.scale] = tensor.Shape{s.DModel}
		case "scalar":
			s.byName[layer.Scope+names.scale] = tensor.Shape{1}
		}
	}
}

func (s shapes) perceptron(prefix string) {
	s.linear(prefix+"linear1.", s.DimFeedforward, s.DModel)
	s.linear(prefix+"linear2.", s.DModel, s.DimFeedforward)
	if s.Activation == "swiglu" {
		s.linear(prefix+"linear_gate.", s.DimFeedforward, s.DModel)
	}
}

func (s shapes) linear(prefix string, out, in int) {
	s.byName[prefix+"weight"] = tensor.Shape{out, in}
	if s.Bias {
		s.byName[prefix+"bias"] = tensor.Shape{out}
	}
}

func (s shapes) norm(name string) {
	s.byName[name+".weight"] = tensor.Shape{s.DModel}
	if s.Bias && s.Norm == "" {
		s.byName[name+".bias"] = tensor.Shape{s.DModel}
	}
}
