package family

import "github.com/torchparity/torchparity/goblock/arch"

var qwen3 = register(Family{
	Name: "Qwen3", Types: []string{"qwen3"},
	Design: llama.but(func(c *arch.Config) { c.QKNorm = "head" }),
	read: func(s settings, d *Description) {
		readQwen(s, d, 128)
		d.takeBiases(s, "attention_bias", "qkv", "out")
	},
	Names: llama.Names.with(table{"self_attn.q_norm": at("self_attn.q_norm"), "self_attn.k_norm": at("self_attn.k_norm")}),
	Tiny:  map[string]string{"qwen3": tiny("qwen3", fewHeads, `"tie_word_embeddings": true`)},
})
