package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "OLMo 2", Types: []string{"olmo2"},
	Design: llama.but(func(c *arch.Config) { c.BranchNorm, c.QKNorm = "after", "whole" }),
	read: func(s settings, d *Description) {
		readLlama(s, d, llamaDefaults{vocabulary: 50304, eps: 1e-5, pad: []int{1}, ends: []int64{50279}})
		d.takeBiases(s, "attention_bias", "qkv", "out")
	},
	Names: qwen3.Names.with(table{"post_norm1": at("post_attention_layernorm"), "post_norm2": at("post_feedforward_layernorm")}),
	Tiny:  map[string]string{"olmo2": tiny("olmo2", fewHeads, `"eos_token_id": 2`)},
})
