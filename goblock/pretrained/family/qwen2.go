package family

import "github.com/torchparity/torchparity/goblock/arch"

var _ = register(Family{
	Name: "Qwen2", Types: []string{"qwen2"}, Names: llama.Names,
	Design: llama.but(func(c *arch.Config) { c.NoBias, c.Biases = false, "qkv" }),
	read:   func(s settings, d *Description) { readQwen(s, d, 0) },
	Tiny: map[string]string{"qwen2": tiny("qwen2", fewHeads, tinyWindow, `"use_sliding_window": true, "max_window_layers": 1`,
		`"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "rope_theta": 50.0, "max_position_embeddings": 128`,
		`"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}`)},
})

func readQwen(s settings, d *Description, headWidth int) {
	readLlama(s, d, llamaDefaults{hidden: 22016, kvHeads: 32, headWidth: headWidth, vocabulary: 151936, context: 32768, ends: []int64{}})
	first := get(s, 28, "max_window_layers")
	d.takeWindows(s, qwenWindow(s), func(layer int) bool { return layer >= first })
}

func qwenWindow(s settings) int {
	if !get(s, false, "use_sliding_window") {
		return 0
	}
	return nullable(s, 4096, "sliding_window")
}
