package suite_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
)

func applied(t *testing.T, text string) suite.Config {
	t.Helper()
	settings, err := suite.ParseSettings(text)
	require.NoError(t, err)
	return settings.Apply(suite.Default())
}

func TestConfigJSONHasOnlyTheBasicKeysByDefault(t *testing.T) {
	encoded, err := json.Marshal(applied(t, "norm=layer,rope=none,positions=learned"))
	require.NoError(t, err)
	assert.JSONEq(t, `{"protocol": 1, "layer": "encoder", "d_model": 512, "nhead": 8, "dim_feedforward": 2048,
		"activation": "relu", "layer_norm_eps": 1e-5, "norm_first": false, "batch_first": true, "bias": true,
		"dropout": 0.1, "training": false, "causal": false, "dtype": "float32"}`, string(encoded))
}

func TestConfigJSONKeepsMeaningfulZeros(t *testing.T) {
	config := applied(t, "layer=gpt,vocab_size=9,context=4,final_norm=false,loss=cross_entropy,ignore_index=0")
	encoded, err := json.Marshal(config)
	require.NoError(t, err)
	assert.Contains(t, string(encoded), `"final_norm":false`)
	var decoded suite.Config
	require.NoError(t, json.Unmarshal(encoded, &decoded))
	assert.Equal(t, config, decoded)
	assert.Zero(t, decoded.IgnoredTarget())
}

func TestApply(t *testing.T) {
	assert.Equal(t, suite.DecoderStack, applied(t, "num_layers=3, layer=decoder").Layer)
	assert.Equal(t, []int{3, 1, 2}, applied(t, "chunks=3+1+2").Chunks)

	gpt := applied(t, "activation=relu,layer=gpt,vocab_size=9,context=4")
	require.NoError(t, gpt.Validate())
	assert.True(t, gpt.NormFirst && gpt.FinalNorm && gpt.Causal)
	assert.Equal(t, "relu", gpt.Activation, "a key that is given beats the layer's usual value, in any order")
	assert.Equal(t, []string{"layer", "num_layers", "final_norm", "vocab_size", "context"}, gpt.Extensions())
}

func TestMatch(t *testing.T) {
	stack := applied(t, "num_layers=2,rope=halves")
	for text, want := range map[string]bool{
		"":                           true,
		"batch=3,seq=9":              true,
		"layer=encoder,num_layers=2": true,
		"layer=encoder":              false,
		"num_layers=3":               false,
		"rope=none":                  false,
		"num_kv_heads=8,head_dim=64,rope_base=1e4,norm=layer": true,
	} {
		settings, err := suite.ParseSettings(text)
		require.NoError(t, err)
		assert.Equal(t, want, settings.Match(stack), text)
	}
}

func TestParseSettingsRefuses(t *testing.T) {
	for text, message := range map[string]string{
		"d_model":              "not key=value",
		"width=3":              `unknown key "width"`,
		"nhead=2,nhead=4":      "given twice",
		"nhead=-1":             "whole number",
		"nhead=99999999999":    "whole number",
		"batch=0":              "1 or more",
		"bias=maybe":           "true or false",
		"activation=swish":     "one of relu, gelu",
		"layer_norm_eps=NaN":   "finite",
		"beta1=0":              "above 0",
		"num_kv_heads=0":       "above 0",
		"chunks=3++1":          "joined by +",
		"ignore_index=nothing": "whole number",
	} {
		_, err := suite.ParseSettings(text)
		assert.ErrorContains(t, err, message, text)
	}
}

func TestValidateRefuses(t *testing.T) {
	for text, message := range map[string]string{
		"protocol=2":                        "protocol",
		"nhead=0":                           "at least 1",
		"nhead=7":                           "d_model 512 is not divisible by nhead 7",
		"num_kv_heads=3":                    "not divisible by num_kv_heads",
		"dropout=1.5":                       "from 0 to 1",
		"layer=gpt":                         "needs vocab_size and context",
		"tie_weights=true":                  "need layer gpt",
		"rope=halves,head_dim=5":            "even head width",
		"num_experts=2,experts_per_token=3": "from 1 to num_experts",
		"chunks=2+0":                        "at least 1",
		"chunks=2,causal=false":             "causal",
		"optimizer=adam":                    "needs steps",
	} {
		assert.ErrorContains(t, applied(t, text).Validate(), message, text)
	}
}

func TestSettingsOfACommand(t *testing.T) {
	settings, err := suite.ParseSettings("seeds=3,std=x,seq=7", "seeds", "std")
	require.NoError(t, err)
	seeds, err := settings.Int("seeds", 1)
	require.NoError(t, err)
	assert.Equal(t, []int{3, 7, 2}, []int{seeds, settings.Seq(1), settings.Batch(2)})
	_, err = settings.Float("std", 1)
	assert.ErrorContains(t, err, `std="x"`)
}

func FuzzSettings(f *testing.F) {
	f.Add("layer=gpt,vocab_size=9,context=4,chunks=1+2,ignore_index=-1")
	f.Add("num_layers=2, nhead=0,num_experts=3,rope=halves")
	f.Fuzz(func(t *testing.T, text string) {
		settings, err := suite.ParseSettings(text)
		if err != nil {
			return
		}
		if config := settings.Apply(suite.Default()); config.Validate() == nil {
			assert.True(t, settings.Match(config))
			_, err := json.Marshal(config)
			assert.NoError(t, err)
		}
	})
}
