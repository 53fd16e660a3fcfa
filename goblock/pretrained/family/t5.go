package family

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
)

var t5Design = arch.Config{
	Kind: arch.Seq2Seq, NormFirst: true, FinalNorm: true, NoBias: true, RMSNorm: true, Positions: arch.NoPositions,
	Variants: arch.Variants{ScoreBias: "relative", AttentionScale: 1},
}

var _ = register(Family{
	Name: "T5", Types: []string{"t5"}, Design: t5Design, Names: t5Names("wi"),
	read: func(s settings, d *Description) {
		d.DModel, d.Heads = s.size(512, "d_model", "hidden_size"), s.size(8, "num_heads", "num_attention_heads")
		d.HeadDim, d.FeedForward, d.Layers = s.size(64, "d_kv", "head_dim"), s.size(2048, "d_ff"), s.size(6, "num_layers", "num_hidden_layers")
		d.DecoderLayers, d.Vocab, d.Longest = s.size(s.size(6, "num_layers"), "num_decoder_layers"), s.size(32128, "vocab_size"), s.size(512, "n_positions")
		d.RelativeBuckets, d.RelativeDistance = s.size(32, "relative_attention_num_buckets"), s.size(128, "relative_attention_max_distance")
		d.Eps, d.Stop = s.eps("layer_norm_epsilon", 1e-6), s.stop(1)
		if !s.has("pad_token_id") {
			d.Stop.Pad = 0
		}

		// The first T5 ties its head and scales what that is given. Later ones do neither.
		d.TieWeights, d.HeadIsOptional = get(s, true, "tie_word_embeddings", "scale_decoder_outputs"), true
		if d.TieWeights {
			d.HeadScale = 1 / math.Sqrt(float64(d.DModel))
		}

		name, gated := strings.CutPrefix(get(s, "relu", "feed_forward_proj"), "gated-")
		if gated && name == "gelu" {
			name = "gelu_new"
		} else if _, known := activations[name]; !known {
			s.refuse("feed_forward_proj", "goblock does not implement that activation")
		}
		if d.Activation = s.activation("dense_act_fn", name); get(s, gated, "is_gated_act") {
			d.Activation, d.Family = s.gate("dense_act_fn", name), gatedT5
		}
	},
	Tiny: map[string]string{
		"t5":      tiny("t5", tinyT5, `"num_layers": 2, "num_decoder_layers": 2`),
		"flan-t5": tiny("t5", tinyT5, `"num_hidden_layers": 1, "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false`),
	},
})

var gatedT5 = register(Family{
	Name: "T5 with a gate (as Flan-T5)", Names: t5Names("wi_1"),
	Design: (&Family{Design: t5Design}).but(func(c *arch.Config) { c.Activation = arch.GeGLUTanh }),
})

const tinyT5 = `"hidden_size": 8, "num_heads": 3, "d_kv": 2, "d_ff": 10, "n_positions": 16, "decoder_start_token_id": 0,
	"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10`

func t5Names(up string) Names {
	// Each branch is one numbered sublayer, and the feed-forward network comes last.
	layer := func(last int) table {
		dense := fmt.Sprintf("layer.%d.DenseReluDense.", last)
		t := table{"linear_gate": at(dense + "wi_0"), "linear1": at(dense + up), "linear2": at(dense + "wo")}
		for ours, theirs := range map[string]string{"self_attn": "layer.0.SelfAttention.", "multihead_attn": "layer.1.EncDecAttention."} {
			t[ours+".in_proj"], t[ours+".out_proj"] = at(theirs+"q", theirs+"k", theirs+"v"), at(theirs+"o")
		}
		for i := range last + 1 {
			t[fmt.Sprint("norm", i+1)] = at(fmt.Sprintf("layer.%d.layer_norm", i))
		}
		return t
	}
	const bias = ".block.0.layer.0.SelfAttention.relative_attention_bias"
	return Names{
		model: table{
			"embed_tokens": slices.Concat(at("shared"), at("encoder.embed_tokens"), at("decoder.embed_tokens")), "head": at("lm_head"),
			"encoder.norm": at("encoder.final_layer_norm"), "encoder.relative_bias": at("encoder" + bias),
			"decoder.norm": at("decoder.final_layer_norm"), "decoder.relative_bias": at("decoder" + bias),
		},
		encoderLayers: "encoder.block", encoderLayer: layer(1),
		layers: "decoder.block", layer: layer(2),
	}
}
