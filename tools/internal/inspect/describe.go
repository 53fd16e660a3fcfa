package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// ourNaming has torch.nn's names, and all that goblock adds to them: what describeParts looks for.
func ourNaming() *naming {
	n := &naming{Family: &family.Family{}}
	c := arch.Config{NormFirst: true, FinalNorm: true, Activation: arch.SwiGLU, LayerScale: arch.Scalar, Variants: arch.Variants{BranchNorm: "sandwich"}}
	for _, c.Kind = range []arch.Kind{arch.GPT, arch.Decoder, arch.BERT} {
		n.add(c, 0)
	}
	return n
}

func (s *stack) describe() Architecture {
	model, layers := s.root, s.layers
	if s.decoder != nil {
		layers = slices.Concat(layers, s.decoder.layers)
	}
	if s.decoder != nil || s.Design.Kind == arch.Seq2Seq {
		model, _ = model.outer()
	}
	parent, _ := model.outer()
	outside := append(model.find(s.outside), parent.find(s.outside).where(func(h held) bool { return h.Role == arch.Logits })...)
	name, kind := s.identify(outside)
	takesTokens := suite.Config{Layer: string(kind)}.IsModel()

	a := Architecture{Name: name, Prefix: model.prefix}
	a.set("layer", kind)
	s.describeSizes(&a)
	s.describeParts(&a, outside.biased(arch.Logits) && takesTokens && kind != arch.BERT)
	if s.listed {
		a.set("num_layers", len(s.layers))
		if s.decoder != nil {
			a.set("num_decoder_layers", len(s.decoder.layers))
		}
		if s.layers[0].of(arch.Normaliser) != nil {
			a.set("final_norm", s.Design.Kind == arch.Seq2Seq || s.root.find(s.outside).norm("norm"))
		}
	}
	if outside.of(arch.TokenTable) != nil && takesTokens {
		s.describeEmbeddings(&a, outside, kind)
	}
	if buckets := outside.of(arch.RelativeBias); buckets != nil {
		a.set("relative_buckets", buckets.Shape[0])
		a.set("nhead", buckets.Shape[len(buckets.Shape)-1])
		a.Unknown[0] = "relative_distance"
		if heads, out := buckets.Shape[len(buckets.Shape)-1], s.layers[0].of(arch.OutProjection).Shape; heads > 0 {
			a.set("head_dim", max(out[len(out)-1]/heads, 1))
		}
	}
	if s.naming != torchNN {
		s.describeDesign(&a)
	}
	for _, h := range slices.Concat(layers...) {
		if !h.Bias && (h.Role == arch.InProjection || h.Role == arch.OutProjection) {
			a.AttentionValues += int64(h.stored.Shape.Len())
		}
	}
	a.Settings = a.Known.String()
	return a
}

// norm reports whether the norm with one of our paths is there.
func (h holdings) norm(path string) bool {
	return slices.ContainsFunc(h, func(one held) bool { return strings.HasSuffix("."+one.Path, "."+path+".weight") })
}

func (s *stack) identify(outside holdings) (string, arch.Kind) {
	name, layer, list := "nn.TransformerEncoder", arch.EncoderLayer, arch.Encoder
	if s.crossAttends() {
		name, layer, list = "nn.TransformerDecoder", arch.DecoderLayer, arch.Decoder
	}
	switch embeds := outside.of(arch.TokenTable) != nil; {
	case s.Design.Kind == arch.Seq2Seq && s.decoder == nil:
		return "Half of a " + s.Name, list
	case s.naming != torchNN:
		return s.Name, s.Design.Kind
	case s.decoder != nil && embeds:
		return "Embeddings and nn.Transformer", arch.Seq2Seq
	case s.decoder != nil:
		return "nn.Transformer", arch.Transformer
	case !s.listed:
		return name + "Layer", layer
	case embeds && (outside.of(arch.TypeTable) != nil || outside.norm("embed_norm") && !outside.norm("norm")):
		return "BERT on nn.TransformerEncoderLayer", arch.BERT
	case embeds && list == arch.Encoder:
		return "GPT on nn.TransformerEncoderLayer", arch.GPT
	}
	return name, list
}

func (s *stack) describeSizes(a *Architecture) {
	layer := s.layers[0]
	width := layer.of(arch.OutProjection).Shape[0] // which is square where it is stored transposed
	down := layer.where(func(h held) bool { return h.Role == arch.Down && !h.Bias })[0]
	a.set("d_model", width)
	if down.transposed {
		a.set("dim_feedforward", down.stored.Shape[0])
	}
	a.set("dim_feedforward", down.stored.Shape[len(down.stored.Shape)-1])

	a.Unknown = []string{"the number of heads"}
	switch in := layer.where(func(h held) bool { return h.Role == arch.InProjection && h.Part == arch.SelfAttention && !h.Bias }); {
	case len(in) == 3 && 0 < in[1].stored.Shape[0] && in[1].stored.Shape[0] < in[0].stored.Shape[0]:
		a.Unknown[0] += fmt.Sprintf(" (there are %d query heads to a key head)", in[0].stored.Shape[0]/in[1].stored.Shape[0])
	case len(in) == 1 && in[0].stored.Shape.Len() != 3*width*width:
		a.Unknown[0] += " (the fused projection shows that num_kv_heads or head_dim is set)"
	}
}

// describeParts reads which of a layer's optional weights are there.
func (s *stack) describeParts(a *Architecture, headHasBias bool) {
	layer, ours := s.layers[0], s.naming == torchNN
	biases, hasNorms := layer.biases(), layer.of(arch.Normaliser) != nil
	if headHasBias {
		biases = append(biases, "head")
	}
	a.set("bias", biases != nil)
	switch {
	case slices.Equal(biases, arch.Biased[:4]) && hasNorms:
		a.set("norm", "rms")
	case biases != nil && !slices.Equal(biases, arch.Biased[:4]) && !slices.Equal(biases, arch.Biased[:5]):
		a.set("biases", strings.Join(biases, "+"))
	}
	switch {
	case !hasNorms:
		a.set("norm_gain", arch.NoGain)
	case layer.norm("post_norm1") && layer.norm("norm1"):
		a.set("branch_norm", "sandwich")
	case layer.norm("post_norm1"):
		a.set("branch_norm", "after")
	}
	if layer.norm("norm1") && !layer.norm("norm2") {
		a.set("parallel", "shared")
	}
	if q, out := layer.of(arch.HeadNorm), layer.of(arch.OutProjection).Shape; q != nil && q.Shape[0] == out[len(out)-1] {
		a.set("qk_norm", "whole")
	} else if q != nil {
		a.set("qk_norm", "head")
	}
	if scale := layer.of(arch.BranchFactor); scale != nil && scale.Shape.Len() == 1 {
		a.set("layer_scale", arch.Scalar)
	} else if scale != nil {
		a.set("layer_scale", arch.PerChannel)
	}

	a.Gated = layer.of(arch.Gate) != nil
	a.unknown(ours, "norm order (pre or post)")
	a.unknown(ours && a.Gated, "the gate's activation")
	a.unknown(!a.Gated && s.Design.Activation == "", "the activation")
	a.unknown(ours && !a.Known.Has("norm") && !layer.biased(arch.Normaliser), "LayerNorm or RMSNorm")
	a.unknown(s.Design.RoPE != "", "rope_base", "context")
	a.unknown(s.Design.Eps == 0, "layer_norm_eps")
	a.unknown(ours, "batch_first", "dropout")
	if router := layer.of(arch.Router); router != nil {
		a.set("num_experts", router.Shape[0])
		a.unknown(true, "experts_per_token")
	}
}

func (s *stack) describeEmbeddings(a *Architecture, outside holdings, kind arch.Kind) {
	tokens := outside.of(arch.TokenTable)
	a.set("vocab_size", tokens.Shape[0])
	positions := outside.of(arch.PositionTable)
	if a.unknown(positions == nil && s.naming == torchNN, "how positions are encoded"); positions != nil {
		a.set("context", positions.Shape[0])
	}
	if types := outside.of(arch.TypeTable); types != nil {
		a.set("type_vocab_size", types.Shape[0])
	}
	if kind == arch.BERT {
		a.set("type_vocab_size", 0)
		return
	}
	head := outside.of(arch.Logits)
	if a.set("tie_weights", head == nil || tensorfile.SameStorage(head, tokens)); outside.norm("embed_norm") {
		a.set("embed_norm", true)
	}
}

// describeDesign adds what the family's names imply.
func (s *stack) describeDesign(a *Architecture) {
	design := suite.ConfigOf(s.Design)
	a.set("norm_first", design.NormFirst)
	for _, key := range design.Differences(suite.ConfigOf(arch.Config{Kind: s.Design.Kind, FinalNorm: design.FinalNorm})) {
		if key != "biases" && (a.Known.Has("vocab_size") || s.Design.Kind != arch.Seq2Seq || !slices.Contains(suite.Keys(suite.OfModel), key)) {
			a.set(key, design.Value(key))
		}
	}
	a.unknown(s.alike != nil, "whether it is "+strings.Join(s.alike, " or ")+", whose weights look the same")
}
