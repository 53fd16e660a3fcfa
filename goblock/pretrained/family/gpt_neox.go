package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "GPT-NeoX", Types: []string{"gpt_neox"},
	Design: arch.Config{Kind: arch.GPT, NormFirst: true, FinalNorm: true, Positions: arch.NoPositions, RoPE: arch.Halves},
	read: func(s settings, d *Description) {
		d.DModel, d.Heads = s.size(6144, "hidden_size"), s.size(64, "num_attention_heads")
		d.FeedForward, d.Layers = s.size(24576, "intermediate_size"), s.size(44, "num_hidden_layers")
		d.Vocab, d.Longest = s.size(50432, "vocab_size"), s.size(2048, "max_position_embeddings")
		d.Activation, d.Eps = s.activation("hidden_act", "gelu"), s.eps("layer_norm_eps", 1e-5)
		d.TieWeights, d.Stop = get(s, false, "tie_word_embeddings"), s.stop(2)
		only(s, "head_dim", d.DModel/d.Heads)
		d.takeRoPE(s, s.ropeParameters(), ropeDefaults{fraction: 0.25, baseKey: "rotary_emb_base", fractionKey: "rotary_pct"})
		if get(s, true, "use_parallel_residual") {
			d.Parallel = "separate"
		}
		if !get(s, true, "attention_bias") {
			d.Biases = "up+down+norm"
		}
	},
	Names: Names{
		model:  table{"embed_tokens": at("embed_in"), "norm": at("final_layer_norm"), "head": at("embed_out")},
		layers: "layers",
		layer: table{
			"norm1": at("input_layernorm"), "self_attn.in_proj": byHead("attention.query_key_value"), "self_attn.out_proj": at("attention.dense"),
			"norm2": at("post_attention_layernorm"), "linear1": at("mlp.dense_h_to_4h"), "linear2": at("mlp.dense_4h_to_h"),
		},
	},
	Tiny: map[string]string{"gpt-neox": tiny("gpt_neox", `"num_attention_heads": 2, "intermediate_size": 10, "hidden_act": "gelu_fast"`,
		`"rotary_pct": 0.7, "rotary_emb_base": 40`)},
})
