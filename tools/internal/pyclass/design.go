package pyclass

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// words are the usual names of some settings. The others are written as their keys say.
var words = map[string]string{
	"activation=relu": "ReLU", "activation=gelu": "GELU", "activation=gelu_tanh": "tanh GELU", "activation=silu": "SiLU",
	"activation=relu_squared": "squared ReLU", "activation=swiglu": "SwiGLU", "activation=geglu": "GeGLU",
	"activation=geglu_tanh": "tanh GeGLU", "activation=reglu": "ReGLU",
	"norm=rms": "RMSNorm", "norm_gain=offset": "gains of 1 + w", "norm_gain=none": "norms with no weights",
	"branch_norm=sandwich": "sandwich norms", "branch_norm=after": "norms only after the branches",
	"parallel=shared": "parallel branches with one norm", "parallel=separate": "parallel branches with two norms",
	"qk_norm=head": "QK-norm by head", "qk_norm=whole": "QK-norm over all heads",
	"rope=halves": "RoPE by halves", "rope=neighbours": "RoPE by neighbours",
	"score_bias=alibi": "ALiBi", "score_bias=relative": "a relative bias", "score_bias=relative_causal": "a causal relative bias",
	"routing=plain": "shares that are not renormalised", "bias=false": "no biases",
}

// isBuiltSize lists the sizes that say how small a class was built, and nothing of its design.
var isBuiltSize = []string{"layer", "num_layers", "vocab_size", "context", "type_vocab_size", "head_dim"}

// designOf puts a configuration into words, and into the settings that demand it.
func designOf(c suite.Config, isAnother bool) *conformance.Design {
	keys := slices.DeleteFunc(c.Extensions(), func(key string) bool {
		return slices.Contains(isBuiltSize, key) || key == "activation" || !slices.Contains(suite.Keys(suite.Design, suite.Size), key)
	})
	kind := map[bool]string{true: "a pre-norm ", false: "a post-norm "}[c.NormFirst] + kinds[c.Layer]
	set := suite.Settings{}.With("layer", c.Layer)
	if c.Layer == suite.Attention {
		kind = kinds[c.Layer]
	} else {
		keys, set = slices.Insert(keys, 0, "activation"), set.With("norm_first", c.NormFirst)
	}
	if c.BranchNorm != "" {
		kind = "a " + kinds[c.Layer]
	}
	if !c.Bias && c.Biases == "" {
		keys = append(keys, "bias")
	}
	if c.NumKVHeads > 0 {
		set = set.With("nhead", c.NHead)
	}

	var named, all []string
	for _, key := range keys {
		set = set.With(key, c.Value(key))
		word, known := words[fmt.Sprint(key, "=", c.Value(key))]
		if !known {
			word = strings.TrimSuffix(fmt.Sprint(strings.ReplaceAll(key, "_", " "), " ", c.Value(key)), " true")
		}
		if all = append(all, word); slices.Contains(suite.Keys(suite.Design), key) && key != "biases" {
			named = append(named, word)
		}
	}
	all = append(all, fmt.Sprintf("%d heads of width %d", c.NHead, c.HeadWidth()))
	if c.Layer != suite.Attention {
		all = append(all, fmt.Sprint("eps ", c.LayerNormEps))
	}
	if c.Causal {
		all, set = append(all, "causal"), set.With("causal", true)
	}
	design := &conformance.Design{Line: kind + ": " + strings.Join(all, ", "), Set: set.String()}
	if isAnother {
		design.Name = strings.TrimSuffix(kind+" with "+strings.Join(named, ", "), " with ")
	}
	return design
}

var kinds = map[string]string{
	suite.Encoder: "layer", suite.Decoder: "layer with cross-attention", suite.Attention: "self-attention alone",
	suite.EncoderStack: "stack", suite.DecoderStack: "stack with cross-attention", suite.Transformer: "encoder and decoder",
	suite.GPT: "language model", suite.BERT: "encoder of tokens", suite.Seq2Seq: "encoder and decoder of tokens",
}

// constructor writes c as the nearest call of torch.nn.
func constructor(c suite.Config) string {
	kind := "Encoder"
	if c.HasCrossAttention() {
		kind = "Decoder"
	}
	python := map[bool]string{true: "True", false: "False"}
	call := fmt.Sprintf("nn.Transformer%sLayer(d_model=%d, nhead=%d, dim_feedforward=%d, activation=%q, "+
		"layer_norm_eps=%g, batch_first=%s, norm_first=%s, bias=%s)",
		kind, c.DModel, c.NHead, c.DimFeedforward, c.Activation,
		c.LayerNormEps, python[c.BatchFirst], python[c.NormFirst], python[c.Bias])
	if c.IsLayer() {
		return call
	} else if c.HasEncoder() {
		depths := fmt.Sprintf("Transformer(num_encoder_layers=%d, num_decoder_layers=%d, ", c.NumLayers, c.DecoderLayers())
		return strings.Replace(call, "TransformerDecoderLayer(", depths, 1)
	}
	norm := "None"
	if c.FinalNorm {
		norm = fmt.Sprintf("nn.LayerNorm(%d, eps=%g)", c.DModel, c.LayerNormEps)
	}
	return fmt.Sprintf("nn.Transformer%s(%s, num_layers=%d, norm=%s)", kind, call, c.NumLayers, norm)
}
