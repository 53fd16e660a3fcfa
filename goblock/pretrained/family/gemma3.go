package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "Gemma 3", Types: []string{"gemma3_text"},
	Design: gemma2.but(func(c *arch.Config) { c.QKNorm = "head" }),
	read: func(s settings, d *Description) {
		s.without("attn_logit_softcapping", "it here, where the transformers library drops it")
		readGemma2(s, d, llamaDefaults{vocabulary: 262208, context: 131072, ownRoPE: true}, s.size(6, "sliding_window_pattern"))
		d.LogitCap = s.cap("final_logit_softcapping", 0)

		// Each type of layer has its own RoPE, and rope_scaling amends that of the layers with no window.
		byType, local := s.object("rope_parameters"), *d
		local.takeRoPE(s, byType.object(slidingAttention), ropeDefaults{baseKey: "rope_local_base_freq"})
		d.takeRoPE(s, byType.object(fullAttention).amended(s.object("rope_scaling")), ropeDefaults{base: 1e6})
		if local.RoPEScaling != "" {
			byType.refuse(slidingAttention, "goblock does not scale RoPE in these layers apart from the others")
		}
		if d.Window > 0 {
			d.WindowRoPEBase = local.RoPEBase
		}
	},
	Names: gemma2.Names.with(table{"self_attn.q_norm": at("self_attn.q_norm"), "self_attn.k_norm": at("self_attn.k_norm")}),
	Tiny: map[string]string{"gemma3": tiny("gemma3_text", fewHeads, tinyWindow, `"query_pre_attn_scalar": 20, "sliding_window_pattern": 2`,
		`"rope_theta": 400.0, "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}`)},
})
