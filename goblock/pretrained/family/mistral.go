package family

var _ = register(Family{
	Name: "Mistral", Types: []string{"mistral"}, Design: llama.Design, Names: llama.Names,
	read: func(s settings, d *Description) {
		readLlama(s, d, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8, eps: 1e-6, base: 1e4})
		d.takeWindow(s, 4096)
	},
})
