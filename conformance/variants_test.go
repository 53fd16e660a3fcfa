package conformance_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/builtin"
	"github.com/torchparity/torchparity/conformance/suite"
)

// goblock and the spec share no arithmetic, so each checks the other in combinations that no fixture has.
func TestGoblockAndTheSpecAgreeOnEveryVariant(t *testing.T) {
	const gpt = "layer=gpt,num_layers=2,positions=none,"
	for _, variant := range []string{
		gpt + "activation=geglu_tanh,norm=rms,norm_gain=offset,branch_norm=sandwich,score_cap=2,logit_cap=3,attention_scale=0.7,window=3,window_layers=10",
		gpt + "activation=relu_squared,parallel=shared,rope=halves,head_dim=8,rope_fraction=0.5,biases=qkv+down+head",
		gpt + "activation=silu,parallel=separate,score_bias=alibi,embed_norm=true,nhead=3,d_model=12,norm_gain=none",
		gpt + "activation=reglu,branch_norm=after,qk_norm=whole,num_kv_heads=1,rope=neighbours,rope_scaling=linear,rope_factor=4",
		gpt + "activation=geglu,qk_norm=head,norm=rms,rope=halves,head_dim=16,rope_scaling=yarn,rope_factor=4,rope_context=64,window=4,window_layers=01,window_rope_base=50",
		gpt + "rope=halves,head_dim=16,rope_scaling=llama3,rope_factor=8,rope_context=64,num_experts=3,routing=plain,head_scale=0.5",
		"layer=gpt,position_offset=2,score_bias=relative_causal,relative_buckets=4,relative_distance=6",
		"layer=bert,position_offset=2,skip_padding=true,window=3",
		"layer=seq2seq,num_layers=2,positions=none,score_bias=relative,relative_buckets=8,relative_distance=6,attention_scale=1,norm=rms,bias=false,tie_weights=true",
		"layer=attention,rope=halves,window=2",
	} {
		uses := []string{"gradients=true"}
		if variant[:9] == gpt[:9] {
			uses = append(uses, "chunks=4+1+4")
		}
		for _, use := range uses {
			t.Run(variant+","+use, func(t *testing.T) {
				t.Parallel()
				report := review(t, builtin.New(), variant+",batch=2,seq=9,"+use)
				assert.Empty(t, report.Findings)
				assert.Equal(t, conformance.VerdictPass, report.Verdict)
				assert.Zero(t, report.Skipped)
			})
		}
	}
}

// Most public reports of wrong ports are of a field of the configuration that was dropped or misread.
func TestAMisreadSettingIsNamed(t *testing.T) {
	const layers = "layer=encoder_stack,num_layers=2,norm_first=true,final_norm=false,batch_first=true,activation=geglu,causal=true,dtype=float32,"
	for name, test := range map[string]struct {
		set, id string
		misread func(*suite.Config)
	}{
		"a window in every layer":  {"window=6,window_layers=10,seq=9", "sliding-window", func(c *suite.Config) { c.WindowLayers = "" }},
		"a window in the others":   {"window=6,window_layers=10,context=40", "sliding-window", func(c *suite.Config) { c.WindowLayers = "01" }},
		"one base for every layer": {"rope=halves,window=3,window_layers=10,window_rope_base=50", "rope-base", func(c *suite.Config) { c.WindowRoPEBase = 0 }},
		"the usual gate":           {"norm=rms", "activation-swapped", func(c *suite.Config) { c.Activation = "swiglu" }},
		"the usual scale":          {"attention_scale=0.1", "attention-scale", func(c *suite.Config) { c.AttentionScale = 0 }},
		"a plain gain":             {"norm_gain=offset,qk_norm=head", "norm-gain-offset", func(c *suite.Config) { c.Gain = "" }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			set := layers + test.set
			if strings.Contains(set, "context") { // which keeps the long cases short
				set = strings.Replace(set, "encoder_stack", "gpt", 1)
			}
			assert.Equal(t, []string{test.id}, ids(review(t, &imitator{before: test.misread}, set)))
		})
	}
}
