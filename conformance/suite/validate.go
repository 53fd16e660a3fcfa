package suite

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Validate reports the first setting that is out of range, or that the others leave without meaning.
func (c Config) Validate() error {
	if c.Protocol != Protocol {
		return fmt.Errorf("protocol is %d, and this release speaks %d", c.Protocol, Protocol)
	}
	if c.Layer == Reference && len(c.Reference) > 0 {
		return nil
	}
	if err := c.validateValues(); err != nil {
		return err
	}
	embeddings := c.VocabSize > 0 || c.Context > 0 || c.Positions != "" || c.ScaleEmbeddings
	cached := len(c.Chunks) > 0 || c.Generate > 0
	for _, rule := range []struct {
		broken  bool
		message string
	}{
		{c.DModel < 1 || c.NHead < 1 || c.DimFeedforward < 1, "d_model, nhead and dim_feedforward must be at least 1"},
		{c.HeadDim == 0 && c.DModel%max(c.NHead, 1) != 0, fmt.Sprintf("d_model %d is not divisible by nhead %d", c.DModel, c.NHead)},
		{c.NHead%max(c.KVHeads(), 1) != 0, fmt.Sprintf("nhead %d is not divisible by num_kv_heads %d", c.NHead, c.NumKVHeads)},
		{c.Dropout > 1, "dropout must be from 0 to 1"},
		{c.IsLayer() && (c.NumLayers > 0 || c.FinalNorm), "num_layers and final_norm need a stack or a model"},
		{!c.IsLayer() && c.NumLayers < 1, "layer " + c.Layer + " needs num_layers"},
		{!c.HasEncoder() && c.NumDecoderLayers > 0, "num_decoder_layers needs layer transformer"},
		{c.IsModel() && (c.VocabSize < 1 || c.Context < 1), "layer " + c.Layer + " needs vocab_size and context"},
		{!c.IsModel() && embeddings, "vocab_size, context, positions and scale_embeddings need layer gpt or bert"},
		{c.IsModel() && !c.BatchFirst, "layer " + c.Layer + " is always batch_first"},
		{c.Layer != BERT && c.TypeVocabSize > 0, "type_vocab_size needs layer bert"},
		{!c.HasHead() && (c.TieWeights || c.Loss != "") || c.Layer != GPT && c.Generate > 0, "tie_weights, generate and loss need layer gpt"},
		{c.Rope != "" && c.RoPEFraction == 0 && c.HeadWidth()%2 != 0, fmt.Sprintf("rope needs an even head width, not %d", c.HeadWidth())},
		{c.Rope == "" && c.RopeBase > 0, "rope_base needs rope"},
		{c.ExpertsPerToken > c.NumExperts || c.NumExperts > 0 && c.ExpertsPerToken < 1, "experts_per_token must be from 1 to num_experts"},
		{slices.ContainsFunc(c.Chunks, func(length int) bool { return length < 1 }), "each of chunks must be at least 1"},
		{cached && (!c.Causal || c.Layer == BERT), "chunks and generate need a causal layer or model"},
		{cached && (c.Gradients || c.Optimizer != "" || c.DropsOut()), "chunks and generate exclude gradients, an optimizer and dropout in training"},
		{c.LabelSmoothing > 1, "label_smoothing must be from 0 to 1"},
		{c.Beta1 >= 1 || c.Beta2 >= 1, "beta1 and beta2 must be below 1"},
		{c.Optimizer != "" && c.Steps < 1, "an optimizer needs steps"},
		{c.Schedule != "" && c.Warmup < 1, "schedule inverse_sqrt needs warmup"},
	} {
		if rule.broken {
			return errors.New(rule.message)
		}
	}
	return c.Short().CheckVariants()
}

// validateValues checks each key by itself.
func (c Config) validateValues() error {
	for _, k := range keys {
		switch field := k.of(&c); {
		case len(k.choices) > 0:
			allowed := k.choices
			if k.optional {
				allowed = allowed[1:] // the default is spelled by leaving the key out
			}
			if word := field.String(); !slices.Contains(allowed, word) && (!k.optional || word != "") {
				return fmt.Errorf("%s is %q, and must be one of %s", k.name, word, strings.Join(allowed, ", "))
			}
		case field.CanInt() && field.Int() < 0 || field.CanFloat() && !(field.Float() >= 0):
			return fmt.Errorf("%s is %v, and must be 0 or more", k.name, field)
		}
	}
	return nil
}
