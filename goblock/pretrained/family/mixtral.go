package family

import "slices"

var _ = register(Family{
	Name: "Llama with a mixture of experts (as Mixtral)", Types: []string{"mixtral"}, Design: llama.Design,
	read: func(s settings, d *Description) {
		readLlama(s, d, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8, eps: 1e-5, rope: ropeDefaults{base: 1e6}})
		d.Experts, d.ExpertsPerToken = s.size(8, "num_local_experts", "num_experts"), s.size(2, "num_experts_per_tok")
		d.Window = nullable(s, 0, "sliding_window")
	},
	Names: llama.Names.with(table{
		"router":                slices.Concat(at("mlp.gate"), at("block_sparse_moe.gate")),
		"experts.#.linear_gate": slices.Concat(stacked("mlp.experts.gate_up_proj", 0, 2), at("block_sparse_moe.experts.#.w1")),
		"experts.#.linear1":     slices.Concat(stacked("mlp.experts.gate_up_proj", 1, 2), at("block_sparse_moe.experts.#.w3")),
		"experts.#.linear2":     slices.Concat(stacked("mlp.experts.down_proj", 0, 1), at("block_sparse_moe.experts.#.w2")),
	}),
	Tiny: map[string]string{"mixtral": tiny("mixtral", tinyHeads, `"intermediate_size": 9, "num_local_experts": 4, "num_experts_per_tok": 2`)},
})
