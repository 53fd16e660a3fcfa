package family

import (
	"cmp"

	"github.com/torchparity/torchparity/goblock/arch"
)

var llama = register(Family{
	Name: "Llama", Types: []string{"llama"},
	Design: arch.Config{
		Kind: arch.GPT, NormFirst: true, FinalNorm: true, NoBias: true, RMSNorm: true, Activation: arch.SwiGLU,
		Positions: arch.NoPositions, RoPE: arch.Halves,
	},
	read: func(s settings, d *Description) {
		readLlama(s, d, llamaDefaults{hidden: 11008, context: 2048, eps: 1e-6, base: 1e4})
		attention, feedForward := get(s, false, "attention_bias"), get(s, false, "mlp_bias")
		if d.NoBias = !attention && !feedForward; !attention {
			d.unbiased = []arch.Part{arch.SelfAttention}
		} else if !feedForward {
			d.unbiased = []arch.Part{arch.FeedForward}
		}
	},
	Names: Names{
		model:  table{"embed_tokens": at("embed_tokens"), "norm": at("norm"), "head": at("lm_head")},
		layers: "layers",
		layer: table{
			"norm1": at("input_layernorm"), "norm2": at("post_attention_layernorm"),
			"self_attn.in_proj": at("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.out_proj": at("self_attn.o_proj"),
			"linear_gate": at("mlp.gate_proj"), "linear1": at("mlp.up_proj"), "linear2": at("mlp.down_proj"),
		},
	},
	Tiny: map[string]string{"llama": tiny("llama", tinyHeads, `"intermediate_size": 20, "rope_theta": 500.0`)},
})

// Meta's own checkpoints have no config.json.
var _ = register(Family{
	Name: "Llama, in Meta's names", Design: func(c arch.Config) arch.Config { c.RoPE = arch.Neighbours; return c }(llama.Design),
	Names: Names{
		model:  table{"embed_tokens": at("tok_embeddings"), "norm": at("norm"), "head": at("output")},
		layers: "layers",
		layer: table{
			"norm1": at("attention_norm"), "norm2": at("ffn_norm"),
			"self_attn.in_proj": at("attention.wq", "attention.wk", "attention.wv"), "self_attn.out_proj": at("attention.wo"),
			"linear_gate": at("feed_forward.w1"), "linear1": at("feed_forward.w3"), "linear2": at("feed_forward.w2"),
		},
	},
})

// llamaDefaults are where Llama and its kin differ.
type llamaDefaults struct {
	hidden, context, kvHeads int
	eps, base                float64
}

func readLlama(s settings, d *Description, defaults llamaDefaults) {
	if name := get(s, "silu", "hidden_act"); name != "silu" && name != "swish" {
		s.refuse("hidden_act", `the only gate that goblock implements is "silu"`)
	}
	d.DModel, d.Heads, d.HeadDim = s.size(4096, "hidden_size"), s.size(32, "num_attention_heads"), get(s, 0, "head_dim")
	d.KVHeads = cmp.Or(nullable(s, defaults.kvHeads, "num_key_value_heads"), d.Heads)
	d.FeedForward, d.Layers = s.size(defaults.hidden, "intermediate_size"), s.size(32, "num_hidden_layers")
	d.Vocab, d.Longest = s.size(32000, "vocab_size"), s.size(defaults.context, "max_position_embeddings")
	d.RoPEBase, d.Eps = s.ropeBase(defaults.base), s.eps("rms_norm_eps", defaults.eps)
	d.TieWeights, d.Stop = get(s, false, "tie_word_embeddings"), s.stop(2)
	d.takePadToken(s)
}
