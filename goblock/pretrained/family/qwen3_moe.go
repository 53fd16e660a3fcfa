package family

import "slices"

var _ = register(Family{
	Name: "Qwen3 with a mixture of experts", Types: []string{"qwen3_moe"}, Design: qwen3.Design,
	read: func(s settings, d *Description) {
		only(s, "decoder_sparse_step", 1)
		s.without("mlp_only_layers", "layers without experts among those with")
		readLlama(s, d, llamaDefaults{width: 2048, layers: 24, kvHeads: 4, vocabulary: 151936, context: 32768, ends: []int64{}})
		d.takeBiases(s, "attention_bias", "qkv", "out")
		d.FeedForward, d.Window = s.size(768, "moe_intermediate_size"), qwenWindow(s)
		d.Experts, d.ExpertsPerToken = s.size(128, "num_experts", "num_local_experts"), s.size(8, "num_experts_per_tok")
		if !get(s, false, "norm_topk_prob") {
			d.Routing = "plain"
		}
	},
	Names: qwen3.Names.with(table{
		"router":                at("mlp.gate"),
		"experts.#.linear_gate": slices.Concat(stacked("mlp.experts.gate_up_proj", 0, 2), at("mlp.experts.#.gate_proj")),
		"experts.#.linear1":     slices.Concat(stacked("mlp.experts.gate_up_proj", 1, 2), at("mlp.experts.#.up_proj")),
		"experts.#.linear2":     slices.Concat(stacked("mlp.experts.down_proj", 0, 1), at("mlp.experts.#.down_proj")),
	}),
	Tiny: map[string]string{"qwen3-moe": tiny("qwen3_moe", fewHeads, `"moe_intermediate_size": 5, "num_experts": 3, "num_experts_per_tok": 2`)},
})
