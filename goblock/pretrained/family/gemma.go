package family

import "github.com/torchparity/torchparity/goblock/arch"

var gemma = register(Family{
	Name: "Gemma", Types: []string{"gemma"}, Names: llama.Names,
	Design: llama.but(func(c *arch.Config) { c.Activation, c.Gain, c.ScaleEmbeddings = arch.GeGLUTanh, arch.OffsetGain, true }),
	read: func(s settings, d *Description) {
		readGemma(s, d, llamaDefaults{width: 3072, hidden: 24576, layers: 28, heads: 16, kvHeads: 16, vocabulary: 256000, context: 8192})
		// transformers 4.44 goes by this key, and version 5 by the other.
		if other := "hidden_activation"; !s.isOff(other) && s.gate(other, "") != d.Activation {
			s.refuse(other, `it disagrees with "hidden_act", and versions of transformers differ on which counts`)
		}
	},
	Tiny: map[string]string{"gemma": tiny("gemma", fewHeads, `"num_key_value_heads": 1`)},
})

func readGemma(s settings, d *Description, usual llamaDefaults) {
	s.without("use_bidirectional_attention", "a Gemma that sees the future")
	usual.headWidth, usual.gate, usual.tied, usual.pad, usual.ends = 256, "gelu_pytorch_tanh", true, []int{0}, []int64{1}
	readLlama(s, d, usual)
	d.takeBiases(s, "attention_bias", "qkv", "out")
}
