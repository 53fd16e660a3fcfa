package family

import "strings"

var _ = register(Family{
	Name: "Phi-3", Types: []string{"phi3"}, Design: llama.Design, adopted: true,
	read: func(s settings, d *Description) {
		readLlama(s, d, llamaDefaults{
			width: 3072, hidden: 8192, vocabulary: 32064, context: 4096, eps: 1e-5, rope: ropeDefaults{fraction: 1}, pad: []int{32000}, ends: []int64{32000},
		})
		if d.Window = nullable(s, 0, "sliding_window"); d.RoPEScaling != "" {
			s.refuse(strings.TrimSuffix(s.ropeParameters().prefix, "."), "in this family any scaling is LongRoPE, which goblock does not implement")
		}
	},
	Names: llama.Names.with(table{
		"self_attn.in_proj": at("self_attn.qkv_proj"), "linear_gate": half("mlp.gate_up_proj", 0), "linear1": half("mlp.gate_up_proj", 1),
	}),
	Tiny: map[string]string{"phi3": tiny("phi3", tinyWindow, `"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 10`,
		`"partial_rotary_factor": 0.75, "pad_token_id": 0, "eos_token_id": 2`)},
})
