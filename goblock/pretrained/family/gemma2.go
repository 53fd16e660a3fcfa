package family

import (
	"math"

	"github.com/torchparity/torchparity/goblock/arch"
)

var gemma2 = register(Family{
	Name: "Gemma 2", Types: []string{"gemma2"},
	Design: gemma.but(func(c *arch.Config) { c.BranchNorm = "sandwich" }),
	read: func(s settings, d *Description) {
		readGemma2(s, d, llamaDefaults{vocabulary: 256000, context: 8192}, 2)
		d.ScoreCap, d.LogitCap = s.cap("attn_logit_softcapping", 50), s.cap("final_logit_softcapping", 30)
	},
	Names: gemma.Names.with(table{
		"post_norm1": at("post_attention_layernorm"), "norm2": at("pre_feedforward_layernorm"), "post_norm2": at("post_feedforward_layernorm"),
	}),
	Tiny: map[string]string{"gemma2": tiny("gemma2", fewHeads, tinyWindow,
		`"query_pre_attn_scalar": 7, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0`)},
})

// readGemma2 gives the window to all but the last of every few layers.
func readGemma2(s settings, d *Description, usual llamaDefaults, few int) {
	usual.width, usual.hidden, usual.layers, usual.heads, usual.kvHeads, usual.gateKey = 2304, 9216, 26, 8, 4, "hidden_activation"
	readGemma(s, d, usual)
	d.AttentionScale = 1 / math.Sqrt(s.positive(256, "query_pre_attn_scalar"))
	d.takeWindows(s, nullable(s, 4096, "sliding_window"), func(layer int) bool { return (layer+1)%few != 0 })
}
