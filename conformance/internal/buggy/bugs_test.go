package buggy

import "strings"

// A bug is one way in which people get a block wrong, and the finding that it must draw.
type bug struct {
	id   string
	name string // switches in the block, joined by &; name@site holds one to a single site
	set  string // the settings that the review needs, to reach it
}

func family(id, set, names string) (bugs []bug) {
	for name := range strings.FieldsSeq(names) {
		bugs = append(bugs, bug{id, name, set})
	}
	return bugs
}

const (
	allBiases = "no-bias&no-norm-bias"
	tinyGPT   = "layer=gpt,num_layers=2,vocab_size=31,context=16,"
)

var families = [][]bug{
	family("norm-placement", "", "always-pre always-post norm-flag-inverted always-post@2 always-pre@1"),
	family("norm-eps-value", "", "eps-1e-6 eps-1e-12 eps-1e-5 eps-0 eps-2.5e-4 eps-1e-3@norm1 eps-1e-6@norm2"),
	family("norm-eps-outside-sqrt", "", "std-plus-eps std-plus-eps@norm1 std-plus-eps@norm3"),
	family("norm-unbiased-variance", "", "n-minus-one n-minus-one@norm2"),
	family("norm-mean-kept", "", "rms-norm rms-norm-no-bias centres-variance-only rms-norm@norm1"),
	family("norm-affine-dropped", "", "no-affine no-gain no-affine@norm2 no-affine@norm3"),
	family("norm-one-pass-variance", "", "one-pass one-pass-clamped one-pass@norm1"),
	family("norms-swapped", "", "norms-1-and-2 norms-2-and-3 norm1-used-twice"),
	family("final-norm-missing", "num_layers=2,final_norm=true", "no-final-norm"),
	family("final-norm-missing", tinyGPT, "no-final-norm"),
	family("final-norm-extra", "num_layers=2,final_norm=false", "always-final-norm"),
	family("final-norm-extra", "", "always-final-norm"),

	family("residual-from-normed", "", "skip-after-norm skip-after-norm@1 skip-after-norm@2 skip-after-norm@3"),
	family("residual-dropped", "", "no-skip no-skip@1 no-skip@2 no-skip@3"),

	family("attention-scale", "", "unscaled scale-by-d-model scale-without-root scale-multiplies scale-one-eighth "+
		"scale-by-heads unscaled@multihead_attn scale-by-d-model@self_attn"),
	family("softmax-axis", "", "softmax-over-queries softmax-over-queries&empty-rows-nan softmax-over-heads softmax-over-queries@multihead_attn"),
	family("softmax-overflow", "", "exp-unshifted exp-unshifted&empty-rows-nan exp-unshifted@self_attn"),
	family("head-split", "", "view-splits view-splits@multihead_attn"),
	family("head-merge", "", "view-merges view-merges@self_attn"),

	family("qkv-order", "", "order-kqv order-qvk order-vkq order-kvq order-qvk@multihead_attn"),
	family("qkv-interleaved", "", "chunks-each-head chunks-each-head@self_attn"),
	family("weight-transposed", "", "reads-in-by-out@out_proj reads-in-by-out@self_attn.out_proj reads-in-by-out@linear1 "+
		"reads-in-by-out@linear2 reads-in-by-out@linear1&reads-in-by-out@linear2 reads-in-by-out@in_proj reads-in-by-out@v "+
		"reads-in-by-out@q&reads-in-by-out@k&reads-in-by-out@v reads-in-by-out@q&reads-in-by-out@k&reads-in-by-out@v&reads-in-by-out@out_proj "+
		"reads-in-by-out@in_proj&reads-in-by-out@out_proj&reads-in-by-out@linear1&reads-in-by-out@linear2"),
	family("bias-dropped", "", "no-bias@q&no-bias@k&no-bias@v no-bias@q no-bias@v no-bias@out_proj no-bias@linear1 no-bias@linear2 "+
		"no-bias@linear1&no-bias@linear2 no-bias@multihead_attn.in_proj no-bias@q&no-bias@k&no-bias@v&no-bias@out_proj "+
		"no-norm-bias no-norm-bias@norm2 no-bias "+allBiases),
	family("weights-untied", tinyGPT+"tie_weights=true", "head-left-at-init head-left-zero"),

	family("mask-inverted", "", "true-means-attend true-means-attend&empty-rows-nan true-means-attend@attention true-means-attend@padding"),
	family("mask-ignored", "", "mask-unused mask-unused@self_attn mask-unused@multihead_attn only-2d-masks only-bool-masks@attention "+
		"mask-unused&padding-unused"),
	family("mask-after-softmax", "", "zeroes-weights zeroes-weights@attention zeroes-weights@padding"),
	family("mask-multiplied", "", "fill-0 fill-0@attention fill-0@padding"),
	family("mask-finite-fill", "", "fill-1e4 adds-1e4 fill-100 fill-10 fill-10@padding"),
	family("float-mask-as-bool", "", "casts-to-bool casts-to-bool&empty-rows-nan casts-to-bool@attention"),
	family("head-mask-order", "", "mask-heads-first mask-heads-first@self_attn"),
	family("causal-off-by-one", "", "sees-one-ahead hides-itself hides-itself&empty-rows-nan"),
	family("padding-mask-ignored", "", "padding-unused@self_attn padding-unused"),
	family("padding-mask-on-queries", "", "pads-rows pads-rows&empty-rows-nan pads-rows-and-columns"),

	family("cross-attention-swapped", "", "cross-swapped cross-swapped-adds-what-fits"),
	family("cross-attention-causal", "", "cross-always-causal cross-shares-causal-flag"),
	family("memory-padding-ignored", "", "padding-unused@multihead_attn"),
	family("memory-normed", "", "memory-normed memory-normed-if-pre"),

	family("gelu-tanh", "", "tanh-gelu tanh-gelu-ten-digits"),
	family("gelu-sigmoid", "", "quick-gelu"),
	family("activation-swapped", "", "always-relu always-gelu activations-exchanged silu"),

	family("dropout-in-eval", "", "ignores-eval ignores-eval@self_attn ignores-eval@dropout2"),
	family("dropout-unscaled", "", "no-rescale no-rescale@self_attn no-rescale@dropout"),
	family("dropout-on-residual", "", "dropout-after-add dropout-after-add@1 dropout-after-add@2"),
	family("dropout-site-missing", "", "no-dropout@dropout no-dropout@self_attn&no-dropout@multihead_attn no-dropout@dropout1 "+
		"no-dropout@dropout3 no-dropout@dropout&no-dropout@self_attn&no-dropout@multihead_attn no-dropout"),

	family("batch-layout", "", "assumes-batch-first assumes-time-first"),
	family("reduced-precision", "", "softmax-float32 norm-float32 weights-float32 activation-float32 output-float32"),
	family("state-leak", "", "sum-not-cleared mask-kept-from-first-call"),

	family("rope-pairing", "rope=halves", "rope-always-neighbours"),
	family("rope-pairing", "rope=neighbours,norm=rms,activation=swiglu", "rope-always-halves"),
	family("rope-base", "rope=halves", "base-500000 base-1000"),
	family("rope-base", "rope=neighbours,rope_base=1000000", "base-10000"),
	family("gqa-head-order", "d_model=48,nhead=6,num_kv_heads=2", "kv-heads-tiled"),
	family("swiglu-swapped", "activation=swiglu", "gate-and-up-exchanged"),
	family("moe-not-renormalised", "num_experts=4,experts_per_token=2", "gates-not-rescaled"),
	family("cache-mask-offset", "chunks=3+1+2", "triangle-from-top-left"),
	family("cache-mask-offset", tinyGPT+"chunks=4+3", "triangle-from-top-left"),
	family("cache-position-offset", "rope=halves,chunks=3+1+2", "positions-restart"),
	family("cache-position-offset", tinyGPT+"chunks=4+1+1", "positions-restart"),
	family("parallel-branches", "layer=encoder,norm_first=true", "parallel-branches"),
	family("norm-gain-offset", "layer=encoder", "gain-plus-one"),
	family("soft-cap", "layer=encoder", "scores-capped"),
	family("sliding-window", "layer=encoder", "window-of-three"),

	// These have no id, and must not be given one.
	family("unexplained", "", "leaky-relu erf-without-root-two activation-at-the-end deepnorm-skip softmax-plus-one values-are-keys no-out-proj"),
}
