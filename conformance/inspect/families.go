package inspect

// family is one way of naming a Transformer's weights.
type family struct {
	name  string
	layer string // the "layer" setting; for torch.nn it depends on what surrounds the layer

	// Names within a layer. A layer is recognised by its attention and its norm. Where there are several, any will do.
	attention    string
	norm         []string
	feedForward  []string // the projection into the hidden layer
	gate, router []string
	query, key   string // where the two may differ in size

	// Names beside the list of layers. The head may also be one level further out.
	tokens, positions, types string
	finalNorm                string
	head                     []string

	settings string // what the family implies
	unknown  []string
}

const (
	unknownHeads      = "the number of heads"
	unknownOrder      = "norm order (pre or post)"
	unknownActivation = "the activation"
	unknownEps        = "layer_norm_eps"
)

var torchNN = &family{
	attention: "self_attn.out_proj.weight", norm: []string{"norm1.weight"},
	feedForward: []string{"linear1.weight", "experts.0.linear1.weight"},
	gate:        []string{"linear_gate.weight", "experts.0.linear_gate.weight"},
	router:      []string{"router.weight"},
	tokens:      "embed_tokens.weight", positions: "embed_positions.weight", types: "embed_types.weight",
	finalNorm: "norm.weight", head: []string{"head.weight"},
}

var families = []*family{
	torchNN,
	{
		name: "GPT-2", layer: "gpt",
		attention: "attn.c_attn.weight", norm: []string{"ln_1.weight"}, feedForward: []string{"mlp.c_fc.weight"},
		tokens: "wte.weight", positions: "wpe.weight", finalNorm: "ln_f.weight", head: []string{"lm_head.weight"},
		settings: "norm_first=true", unknown: []string{unknownHeads, unknownActivation, unknownEps},
	},
	{
		name: "BERT", layer: "bert",
		attention: "attention.self.query.weight", feedForward: []string{"intermediate.dense.weight"},
		norm:   []string{"attention.output.LayerNorm.weight", "attention.output.LayerNorm.gamma"},
		tokens: "embeddings.word_embeddings.weight", positions: "embeddings.position_embeddings.weight",
		types:    "embeddings.token_type_embeddings.weight",
		settings: "norm_first=false", unknown: []string{unknownHeads, unknownActivation, unknownEps},
	},
	{
		name: "Llama", layer: "gpt",
		attention: "self_attn.o_proj.weight", norm: []string{"input_layernorm.weight"},
		feedForward: []string{"mlp.up_proj.weight", "block_sparse_moe.experts.0.w3.weight", "mlp.experts.0.up_proj.weight", "mlp.experts.down_proj"},
		router:      []string{"block_sparse_moe.gate.weight", "mlp.gate.weight"},
		query:       "self_attn.q_proj.weight", key: "self_attn.k_proj.weight",
		tokens: "embed_tokens.weight", finalNorm: "norm.weight", head: []string{"lm_head.weight"},
		settings: "norm_first=true,norm=rms,activation=swiglu,positions=none,rope=halves",
		unknown:  []string{unknownHeads, "rope_base", "context", unknownEps},
	},
	{
		name: "Llama, in Meta's names", layer: "gpt",
		attention: "attention.wo.weight", norm: []string{"attention_norm.weight"}, feedForward: []string{"feed_forward.w3.weight"},
		query: "attention.wq.weight", key: "attention.wk.weight",
		tokens: "tok_embeddings.weight", finalNorm: "norm.weight", head: []string{"output.weight"},
		settings: "norm_first=true,norm=rms,activation=swiglu,positions=none,rope=neighbours",
		unknown:  []string{unknownHeads, "rope_base", "context", unknownEps},
	},
}
