package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "Phi", Types: []string{"phi"},
	Design: arch.Config{
		Kind: arch.GPT, NormFirst: true, FinalNorm: true, Positions: arch.NoPositions, RoPE: arch.Halves,
		Variants: arch.Variants{Parallel: "shared", Biases: "qkv+out+up+down+norm+head"},
	},
	read: func(s settings, d *Description) {
		d.DModel, d.Heads, d.HeadDim = s.size(2048, "hidden_size"), s.size(32, "num_attention_heads"), get(s, 0, "head_dim")
		d.KVHeads, d.FeedForward = nullable(s, 0, "num_key_value_heads"), s.size(8192, "intermediate_size")
		d.Layers, d.Vocab, d.Longest = s.size(24, "num_hidden_layers"), s.size(51200, "vocab_size"), s.size(2048, "max_position_embeddings")
		d.Activation, d.Eps = s.activation("hidden_act", "gelu_new"), s.eps("layer_norm_eps", 1e-5)
		d.TieWeights, d.Stop = get(s, false, "tie_word_embeddings"), s.stop(2)
		d.takeRoPE(s, s.ropeParameters(), ropeDefaults{fraction: 0.5})
		d.takePadToken(s)
		if get(s, false, "qk_layernorm") {
			d.QKNorm = "head"
		}
	},
	Names: Names{
		model:  table{"embed_tokens": at("embed_tokens"), "norm": at("final_layernorm"), "head": at("lm_head")},
		layers: "layers",
		layer: table{
			"self_attn.in_proj": at("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.out_proj": at("self_attn.dense"),
			"self_attn.q_norm": at("self_attn.q_layernorm"), "self_attn.k_norm": at("self_attn.k_layernorm"),
			"norm1": at("input_layernorm"), "linear1": at("mlp.fc1"), "linear2": at("mlp.fc2"),
		},
	},
	Tiny: map[string]string{"phi": tiny("phi", `"num_attention_heads": 3, "intermediate_size": 10, "qk_layernorm": true`)},
})
