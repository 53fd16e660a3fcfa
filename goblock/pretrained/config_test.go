package pretrained_test

import (
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/pretrained"
)

func parse(modelType, rest string) (goblock.Config, error) {
	return pretrained.ParseConfig([]byte(`{"model_type": "` + modelType + `", ` + rest + `}`))
}

func TestASettingThatIsNotImplementedIsNamed(t *testing.T) {
	for _, c := range []struct{ modelType, rest, named string }{
		{"mamba", `"d_model": 8`, `"model_type" is "mamba"`},
		{"gpt2", `"scale_attn_by_inverse_layer_idx": true`, "scale_attn_by_inverse_layer_idx"},
		{"gpt2", `"scale_attn_weights": false`, "scale_attn_weights"},
		{"gpt2", `"reorder_and_upcast_attn": true`, "reorder_and_upcast_attn"},
		{"gpt2", `"add_cross_attention": true`, "add_cross_attention"},
		{"gpt2", `"activation_function": "quick_gelu"`, "quick_gelu"},
		{"gpt2", `"pruned_heads": {"0": [1]}`, "pruned_heads"},
		{"gpt2", `"auto_map": {"AutoModel": "mine.Model"}`, "auto_map"},
		{"gpt2", `"n_inner": 0`, `"n_inner" is 0`},
		{"gpt2", `"hidden_size": -4`, `"hidden_size" is -4`},
		{"gpt2", `"n_head": "12"`, `"n_head" is "12"`},
		{"gpt2", `"n_head": 7`, "7 heads"},
		{"bert", `"position_embedding_type": "relative_key"`, "position_embedding_type"},
		{"bert", `"is_decoder": true`, "is_decoder"},
		{"bert", `"hidden_act": "mish"`, "hidden_act"},
		{"llama", `"rope_scaling": {"type": "dynamic", "factor": 2}`, "rope_scaling.type"},
		{"llama", `"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5}`, "llama3"},
		{"llama", `"rope_parameters": {"partial_rotary_factor": 0.5}`, "partial_rotary_factor"},
		{"llama", `"partial_rotary_factor": 0.5`, "partial_rotary_factor"},
		{"llama", `"rope_theta": 0`, "rope_theta"},
		{"llama", `"hidden_act": "relu2"`, "hidden_act"},
		{"gemma", `"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"`, `"hidden_activation" is "gelu_pytorch_tanh": it disagrees with "hidden_act"`},
		{"llama", `"is_causal": false`, "is_causal"},
		{"llama", `"quantization_config": {"bits": 4}`, "quantization_config"},
		{"llama", `"rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": false}`, "rope_scaling.truncate"},
		{"llama", `"rope_scaling": {"rope_type": "linear"}`, "rope_factor"},
		{"qwen2", `"num_hidden_layers": 1, "layer_types": ["sliding_attention"]`, "layer_types"},
		{"qwen3", `"layer_types": ["full_attention"]`, "an entry for each layer"},
		{"qwen3_moe", `"decoder_sparse_step": 2`, "decoder_sparse_step"},
		{"qwen3_moe", `"mlp_only_layers": [0]`, "mlp_only_layers"},
		{"gemma", `"use_bidirectional_attention": true`, "use_bidirectional_attention"},
		{"gemma2", `"query_pre_attn_scalar": 0`, "query_pre_attn_scalar"},
		{"gemma2", `"num_hidden_layers": 2000000000`, "Layers"},
		{"gemma3_text", `"attn_logit_softcapping": 50`, "attn_logit_softcapping"},
		{"gemma3_text", `"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}`, "rope_parameters.sliding_attention"},
		{"phi3", `"rope_scaling": {"type": "longrope"}`, "longrope"},
		{"phi3", `"rope_scaling": {"type": "yarn", "factor": 2}`, "LongRoPE"},
		{"bloom", `"apply_residual_connection_post_layernorm": true`, "apply_residual_connection_post_layernorm"},
		{"bloom", `"pretraining_tp": 2, "slow_but_exact": true`, "slow_but_exact"},
		{"bloom", `"n_layer": 4096, "n_head": 4096, "hidden_size": 4096`, "the limit"},
		{"roberta", `"pad_token_id": null`, "pad_token_id"},
		{"t5", `"feed_forward_proj": "gated-mish"`, "feed_forward_proj"},
		{"t5", `"is_encoder_decoder": false`, "is_encoder_decoder"},
		{"mistral", `"sliding_window": null, "layer_types": ["sliding_attention"]`, "layer_types"},
		{"mixtral", `"sliding_window": 0`, "sliding_window"},
		{"mixtral", `"num_hidden_layers": 4000, "num_local_experts": 4000`, "the limit"},
	} {
		_, err := parse(c.modelType, c.rest)
		assert.ErrorContains(t, err, c.named, c.rest)
	}
}

func TestSpellingsThatMeanTheSame(t *testing.T) {
	for _, c := range []struct{ modelType, one, other string }{
		{"llama", `"rope_theta": 500, "rope_scaling": null`, `"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}`},
		{"llama", `"num_key_value_heads": null, "head_dim": null`, `"num_key_value_heads": 32, "hidden_act": "swish"`},
		{"mixtral", `"num_experts": 4`, `"num_local_experts": 4, "router_jitter_noise": 0.1, "router_aux_loss_coef": 0.02`},
		{"gpt2", `"n_embd": 24, "n_layer": 1, "n_inner": null`, `"hidden_size": 24, "num_hidden_layers": 1, "n_inner": 96`},
		{"gpt2", `"n_ctx": 1024, "summary_activation": "tanh", "attn_pdrop": 0.1`, `"pruned_heads": { }, "_attn_implementation_autoset": true`},
		{"bert", `"position_embedding_type": "absolute"`, `"pooler_num_attention_heads": 12, "output_attentions": true, "directionality": "bidi"`},
	} {
		one, err := parse(c.modelType, c.one)
		require.NoError(t, err)
		other, err := parse(c.modelType, c.other)
		require.NoError(t, err)
		assert.Empty(t, cmp.Diff(one, other), c.other)
	}
}

func FuzzParseConfig(f *testing.F) {
	for _, family := range families {
		text, err := os.ReadFile(checkpoints + family + "/config.json")
		require.NoError(f, err)
		f.Add(text)
	}
	f.Add([]byte("null"))
	f.Fuzz(func(t *testing.T, text []byte) {
		if config, err := pretrained.ParseConfig(text); err == nil {
			_, err = goblock.Parameters(config)
			require.NoError(t, err)
		}
	})
}
