package family

var _ = register(Family{
	Name: "Mistral", Types: []string{"mistral"}, Design: llama.Design, Names: llama.Names,
	read: func(s settings, d *Description) {
		readLlama(s, d, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8})
		d.takeWindows(s, nullable(s, 4096, "sliding_window"), func(int) bool { return true })
	},
	Tiny: map[string]string{"mistral": tiny("mistral", fewHeads, tinyWindow)},
})
