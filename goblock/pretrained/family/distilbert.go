package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "DistilBERT", Types: []string{"distilbert"}, Design: arch.Config{Kind: arch.BERT, Eps: 1e-12},
	// sinusoidal_pos_embds only says how the table of positions began.
	read: func(s settings, d *Description) {
		d.DModel, d.Heads = s.size(768, "dim", "hidden_size"), s.size(12, "n_heads", "num_attention_heads")
		d.FeedForward, d.Layers = s.size(3072, "hidden_dim"), s.size(6, "n_layers", "num_hidden_layers")
		d.Vocab, d.Context, d.Activation = s.size(30522, "vocab_size"), s.size(512, "max_position_embeddings"), s.activation("activation", "gelu")
		d.takePadToken(s, 0)
	},
	Names: Names{
		model: table{
			"embed_tokens": at("embeddings.word_embeddings"), "embed_positions": at("embeddings.position_embeddings"), "embed_norm": at("embeddings.LayerNorm"),
		},
		layers: "transformer.layer",
		layer: table{
			"self_attn.in_proj":  at("attention.q_lin", "attention.k_lin", "attention.v_lin"),
			"self_attn.out_proj": at("attention.out_lin"), "norm1": at("sa_layer_norm"),
			"linear1": at("ffn.lin1"), "linear2": at("ffn.lin2"), "norm2": at("output_layer_norm"),
		},
	},
	Tiny: map[string]string{"distilbert": tiny("distilbert", `"n_heads": 3, "hidden_dim": 10`)},
})
