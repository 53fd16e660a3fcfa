package pyclass

import (
	"fmt"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
)

// constructor writes c as the nearest call of torch.nn. What that call cannot say follows as a comment.
func constructor(c suite.Config) string {
	kind := "Encoder"
	if c.HasCrossAttention() {
		kind = "Decoder"
	}
	call := fmt.Sprintf("nn.Transformer%sLayer(d_model=%d, nhead=%d, dim_feedforward=%d, activation=%q, "+
		"layer_norm_eps=%g, batch_first=%s, norm_first=%s, bias=%s)",
		kind, c.DModel, c.NHead, c.DimFeedforward, c.Activation,
		c.LayerNormEps, boolean(c.BatchFirst), boolean(c.NormFirst), boolean(c.Bias))
	if !c.IsLayer() {
		norm := "None"
		if c.FinalNorm {
			norm = fmt.Sprintf("nn.LayerNorm(%d, eps=%g)", c.DModel, c.LayerNormEps)
		}
		call = fmt.Sprintf("nn.Transformer%s(%s, num_layers=%d, norm=%s)", kind, call, c.NumLayers, norm)
	}

	var extras []string
	for _, extra := range []struct {
		has  bool
		text string
	}{
		{c.Causal, "a causal mask"},
		{c.Norm != "", "RMSNorm"},
		{c.Rope != "", fmt.Sprintf("RoPE (%s, base %g)", c.Rope, c.RotaryBase())},
		{c.KVHeads() != c.NHead, fmt.Sprintf("%d key-value heads", c.KVHeads())},
		{c.HeadWidth()*c.NHead != c.DModel, fmt.Sprintf("heads of width %d", c.HeadWidth())},
		{c.LayerScale != "", "a " + c.LayerScale + " layer scale"},
		{c.IsModel(), fmt.Sprintf("embeddings of %d tokens", c.VocabSize)},
		{c.IsModel() && c.Positions == "", fmt.Sprintf("%d learned positions", c.Context)},
		{c.Positions == "sinusoidal", "sinusoidal positions"},
		{c.IsModel() && c.TieWeights, "a tied head"},
		{c.IsModel() && !c.TieWeights, "an untied head"},
	} {
		if extra.has {
			extras = append(extras, extra.text)
		}
	}
	if len(extras) == 0 {
		return call
	}
	return call + "  # with " + strings.Join(extras, ", ")
}

func boolean(value bool) string {
	if value {
		return "True"
	}
	return "False"
}
