package pretrained

import (
	"regexp"
	"strings"
)

// naming says where a family keeps each of goblock's modules. # stands for the number of an expert.
type naming struct {
	layers         string
	outer, inLayer map[string]string
	// conv1D says that the matrices in a layer are stored as (inputs, outputs).
	conv1D bool
}

var gpt2Names = &naming{
	layers: "h", conv1D: true,
	outer: map[string]string{"embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f"},
	inLayer: map[string]string{
		"norm1": "ln_1", "self_attn.in_proj": "attn.c_attn", "self_attn.out_proj": "attn.c_proj",
		"norm2": "ln_2", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj",
	},
}

var bertNames = &naming{
	layers: "encoder.layer",
	outer: map[string]string{
		"embed_tokens": "embeddings.word_embeddings", "embed_positions": "embeddings.position_embeddings",
		"embed_types": "embeddings.token_type_embeddings", "embed_norm": "embeddings.LayerNorm",
	},
	inLayer: map[string]string{
		"self_attn.q_proj": "attention.self.query", "self_attn.k_proj": "attention.self.key", "self_attn.v_proj": "attention.self.value",
		"self_attn.out_proj": "attention.output.dense", "norm1": "attention.output.LayerNorm",
		"linear1": "intermediate.dense", "linear2": "output.dense", "norm2": "output.LayerNorm",
	},
}

var llamaNames = &naming{
	layers: "layers",
	outer:  map[string]string{"embed_tokens": "embed_tokens", "norm": "norm"},
	inLayer: map[string]string{
		"norm1": "input_layernorm", "norm2": "post_attention_layernorm",
		"self_attn.q_proj": "self_attn.q_proj", "self_attn.k_proj": "self_attn.k_proj", "self_attn.v_proj": "self_attn.v_proj",
		"self_attn.out_proj": "self_attn.o_proj",
		"linear_gate":        "mlp.gate_proj", "linear1": "mlp.up_proj", "linear2": "mlp.down_proj",
		"router":                "block_sparse_moe.gate",
		"experts.#.linear_gate": "block_sparse_moe.experts.#.w1",
		"experts.#.linear1":     "block_sparse_moe.experts.#.w3",
		"experts.#.linear2":     "block_sparse_moe.experts.#.w2",
	},
}

var (
	// buffers are saved by some versions of transformers, and follow from the configuration.
	buffers = regexp.MustCompile(`(^|\.)(attn\.bias|attn\.masked_bias|position_ids|token_type_ids|rotary_emb\.(inv_freq|cos_cached|sin_cached))$`)
	// heads sit on top of the model, and change nothing that it computes.
	heads = regexp.MustCompile(`^(pooler|cls|classifier|qa_outputs|score|multiple_choice_head)\.`)

	ourNames = regexp.MustCompile(`^(?:layers\.(\d+)\.)?(?:experts\.(\d+)\.)?(.*)[._](weight|bias)$`)
)

// ourName is a name of goblock's, taken apart. layer and expert may be empty.
type ourName struct{ layer, expert, module, kind string }

func parseName(name string) ourName {
	parts := ourNames.FindStringSubmatch(name)
	return ourName{parts[1], parts[2], parts[3], parts[4]}
}

// layer returns the prefix of one layer's names.
func (n *naming) layer(number string) string { return n.layers + "." + number + "." }

// translate returns the family's name for a tensor of goblock's.
func (n *naming) translate(name ourName) string {
	module := n.inLayer[name.module]
	switch {
	case name.layer == "":
		return n.outer[name.module] + "." + name.kind
	case name.expert != "":
		module = strings.Replace(n.inLayer["experts.#."+name.module], "#", name.expert, 1)
	}
	return n.layer(name.layer) + module + "." + name.kind
}

// oldSpellings are from BERT's days in TensorFlow.
var oldSpellings = strings.NewReplacer("LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias")
