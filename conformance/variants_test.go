package conformance_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/builtin"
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
