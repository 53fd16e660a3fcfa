package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "GPT-2", Types: []string{"gpt2"},
	Design: arch.Config{Kind: arch.GPT, NormFirst: true, FinalNorm: true},
	read: func(s settings, d *Description) {
		only(s, "scale_attn_weights", true)
		only(s, "scale_attn_by_inverse_layer_idx", false)
		only(s, "reorder_and_upcast_attn", false)
		d.DModel, d.Heads = s.size(768, "n_embd", "hidden_size"), s.size(12, "n_head", "num_attention_heads")
		d.FeedForward, d.Layers = s.size(4*d.DModel, "n_inner"), s.size(12, "n_layer", "num_hidden_layers")
		d.Vocab, d.Context = s.size(50257, "vocab_size"), s.size(1024, "n_positions", "max_position_embeddings")
		d.Activation, d.Eps = s.activation("activation_function", "gelu_new"), s.eps("layer_norm_epsilon", 1e-5)
		d.TieWeights, d.Stop = get(s, true, "tie_word_embeddings"), s.stop(50256)
	},
	Names: Names{
		model:  table{"embed_tokens": at("wte"), "embed_positions": at("wpe"), "norm": at("ln_f"), "head": at("lm_head")},
		layers: "h",
		layer: table{
			"norm1": at("ln_1"), "self_attn.in_proj": conv1D("attn.c_attn"), "self_attn.out_proj": conv1D("attn.c_proj"),
			"norm2": at("ln_2"), "linear1": conv1D("mlp.c_fc"), "linear2": conv1D("mlp.c_proj"),
		},
	},
	Tiny: map[string]string{"gpt2": tiny("gpt2", `"num_attention_heads": 3, "bos_token_id": 1, "eos_token_id": 2`)},
})
