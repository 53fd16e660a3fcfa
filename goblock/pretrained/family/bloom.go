package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "BLOOM", Types: []string{"bloom"},
	Design: arch.Config{
		Kind: arch.GPT, NormFirst: true, FinalNorm: true, Positions: arch.NoPositions, Activation: arch.GELUTanh,
		Variants: arch.Variants{ScoreBias: "alibi", EmbedNorm: true},
	},
	read: func(s settings, d *Description) {
		only(s, "apply_residual_connection_post_layernorm", false)
		if get(s, 1, "pretraining_tp") > 1 { // together they leave two biases out
			only(s, "slow_but_exact", false)
		}
		d.DModel, d.Heads = s.size(64, "hidden_size", "n_embed"), s.size(8, "n_head", "num_attention_heads")
		d.FeedForward, d.Layers = 4*d.DModel, s.size(2, "n_layer", "num_hidden_layers")
		d.Vocab, d.Longest, d.Eps = s.size(250880, "vocab_size"), s.size(2048, "seq_length"), s.eps("layer_norm_epsilon", 1e-5)
		d.TieWeights, d.Stop = get(s, true, "tie_word_embeddings"), s.stop(2)
	},
	Names: Names{
		model:  table{"embed_tokens": at("word_embeddings"), "embed_norm": at("word_embeddings_layernorm"), "norm": at("ln_f"), "head": at("lm_head")},
		layers: "h",
		layer: table{
			"norm1": at("input_layernorm"), "self_attn.in_proj": byHead("self_attention.query_key_value"), "self_attn.out_proj": at("self_attention.dense"),
			"norm2": at("post_attention_layernorm"), "linear1": at("mlp.dense_h_to_4h"), "linear2": at("mlp.dense_4h_to_h"),
		},
	},
	// A number of heads that is no power of two has slopes of both kinds.
	Tiny: map[string]string{"bloom": tiny("bloom", `"num_attention_heads": 3, "hidden_size": 9, "seq_length": 16`)},
})
