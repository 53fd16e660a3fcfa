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
		readLlama(s, d, llamaDefaults{})
		d.takeBiases(s, "attention_bias", "qkv", "out")
		d.takeBiases(s, "mlp_bias", "up", "down")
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
	Tiny: map[string]string{
		"llama": tiny("llama", tinyHeads, `"intermediate_size": 20, "rope_theta": 500.0`),
		// Of its four frequencies one is kept, one is blended and two are slowed.
		"llama3": tiny("llama", fewHeads, `"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "rope_theta": 50.0`,
			`"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 1.5, "original_max_position_embeddings": 12}`),
	},
})

// Meta's own checkpoints have no config.json.
var _ = register(Family{
	Name: "Llama, in Meta's names", Design: llama.but(func(c *arch.Config) { c.RoPE = arch.Neighbours }),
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

// llamaDefaults are what absent keys mean to one of Llama's kin. A zero is Llama's own value.
type llamaDefaults struct {
	width, hidden, layers, heads, kvHeads, headWidth, vocabulary, context int

	eps           float64
	rope          ropeDefaults
	gateKey, gate string
	tied          bool
	pad           []int
	ends          []int64
	ownRoPE       bool // the family reads RoPE's keys itself
}

func readLlama(s settings, d *Description, usual llamaDefaults) {
	d.DModel, d.Heads = s.size(cmp.Or(usual.width, 4096), "hidden_size"), s.size(cmp.Or(usual.heads, 32), "num_attention_heads")
	d.KVHeads, d.HeadDim = cmp.Or(nullable(s, usual.kvHeads, "num_key_value_heads"), d.Heads), get(s, usual.headWidth, "head_dim")
	d.FeedForward, d.Layers = s.size(cmp.Or(usual.hidden, 11008), "intermediate_size"), s.size(cmp.Or(usual.layers, 32), "num_hidden_layers")
	d.Vocab, d.Longest = s.size(cmp.Or(usual.vocabulary, 32000), "vocab_size"), s.size(cmp.Or(usual.context, 2048), "max_position_embeddings")
	d.Activation, d.Eps = s.gate(cmp.Or(usual.gateKey, "hidden_act"), cmp.Or(usual.gate, "silu")), s.eps("rms_norm_eps", cmp.Or(usual.eps, 1e-6))
	if usual.ends == nil {
		usual.ends = []int64{2}
	}
	d.TieWeights, d.Stop = get(s, usual.tied, "tie_word_embeddings"), s.stop(usual.ends...)
	d.takePadToken(s, usual.pad...)
	if !usual.ownRoPE {
		d.takeRoPE(s, s.ropeParameters(), usual.rope)
	}
}
