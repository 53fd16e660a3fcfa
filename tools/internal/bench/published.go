package bench

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/tools/internal/recipe"
)

// writePublished tells the peers in dir which model of the transformers library computes c, if any does.
func writePublished(dir string, c suite.Config) error {
	want := suite.ConfigOf(c.Short())
	want.Dropout, want.TieWeights = 0, false // a recipe has neither
	settings := publishedSettings(c)
	for _, f := range family.All {
		for _, modelType := range f.Types {
			settings["model_type"] = modelType
			text, _ := json.Marshal(settings) // of validated numbers
			if r, err := recipe.Of(text); err == nil && reflect.DeepEqual(r.Whole.Config, want) {
				r.Settings = text
				text, err = json.Marshal(r)
				return cmp.Or(err, os.WriteFile(filepath.Join(dir, "published.json"), text, 0o666))
			}
		}
	}
	return nil
}

// publishedSettings is c as a Hugging Face config.json. Each family reads its own spellings, and ignores the rest.
func publishedSettings(c suite.Config) map[string]any {
	activation := cmp.Or(map[string]string{"gelu_tanh": "gelu_pytorch_tanh", "swiglu": "silu"}[c.Activation], c.Activation)
	return map[string]any{
		"hidden_size": c.DModel, "num_attention_heads": c.NHead, "num_hidden_layers": c.NumLayers,
		"num_key_value_heads": cmp.Or(c.NumKVHeads, c.NHead), "head_dim": cmp.Or(c.HeadDim, c.DModel/c.NHead),
		"n_inner": c.DimFeedforward, "intermediate_size": c.DimFeedforward, "activation_function": activation, "hidden_act": activation,
		"layer_norm_epsilon": c.LayerNormEps, "layer_norm_eps": c.LayerNormEps, "rms_norm_eps": c.LayerNormEps,
		"attention_bias": c.Bias, "mlp_bias": c.Bias, "rope_theta": c.RotaryBase(),
		"num_local_experts": c.NumExperts, "num_experts_per_tok": c.ExpertsPerToken,
		"vocab_size": c.VocabSize, "type_vocab_size": c.TypeVocabSize, "max_position_embeddings": c.Context,
		"tie_word_embeddings": c.TieWeights, "pad_token_id": nil, "sliding_window": nil,
		"attn_pdrop": c.Dropout, "attention_probs_dropout_prob": c.Dropout, "attention_dropout": c.Dropout,
		"resid_pdrop": c.Dropout, "hidden_dropout_prob": c.Dropout, "embd_pdrop": 0.0,
	}
}
