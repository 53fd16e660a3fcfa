package family

import "github.com/torchparity/torchparity/goblock/arch"

var bert = register(Family{
	Name: "BERT", Types: []string{"bert"},
	Design: arch.Config{Kind: arch.BERT},
	read: func(s settings, d *Description) {
		readBERT(s, d, 30522)
		d.takePadToken(s, 0)
	},
	Names: Names{
		model: table{
			"embed_tokens": at("embeddings.word_embeddings"), "embed_positions": at("embeddings.position_embeddings"),
			"embed_types": at("embeddings.token_type_embeddings"), "embed_norm": at("embeddings.LayerNorm"),
		},
		layers: "encoder.layer",
		layer: table{
			"self_attn.in_proj":  at("attention.self.query", "attention.self.key", "attention.self.value"),
			"self_attn.out_proj": at("attention.output.dense"), "norm1": at("attention.output.LayerNorm"),
			"linear1": at("intermediate.dense"), "linear2": at("output.dense"), "norm2": at("output.LayerNorm"),
		},
	},
	Tiny: map[string]string{"bert": tiny("bert", `"num_attention_heads": 3, "intermediate_size": 20`)},
})

func readBERT(s settings, d *Description, vocabulary int) {
	only(s, "position_embedding_type", "absolute")
	only(s, "is_decoder", false)
	d.DModel, d.Heads = s.size(768, "hidden_size"), s.size(12, "num_attention_heads")
	d.FeedForward, d.Layers = s.size(3072, "intermediate_size"), s.size(12, "num_hidden_layers")
	d.Vocab, d.Context, d.TokenTypes = s.size(vocabulary, "vocab_size"), s.size(512, "max_position_embeddings"), s.size(2, "type_vocab_size")
	d.Activation, d.Eps = s.activation("hidden_act", "gelu"), s.eps("layer_norm_eps", 1e-12)
}
