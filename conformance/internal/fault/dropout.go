package fault

import "github.com/torchparity/torchparity/conformance/internal/spec"

// The families of faults in dropout.
var (
	DropoutInEval = &Family{
		ID: "dropout-in-eval", Area: "Dropout",
		Explanation: "In eval mode dropout does nothing. F.dropout and scaled_dot_product_attention do not know the module's mode.",
		Fix:         "Drop only in training: pass training=self.training, or dropout_p=0 in eval.",
		Probe:       "Identical examples in one batch, or identical calls, give different results with dropout above 0 and the same with 0.",
	}
	DropoutUnscaled = &Family{
		ID: "dropout-unscaled", Area: "Dropout",
		Explanation: "Training multiplies what is kept by 1/(1 - p), so that eval needs no scaling.",
		Fix:         "Divide the kept values by 1 - p in training, and do nothing in eval.",
		Probe:       "A class differs from eval mode with each dropout replaced by its average, and not with each taken out.",
		Forms: []*Form{
			dropping("kept values are not divided by 1 - p", 0, spec.Eval, (*spec.Pass).Mul),
			dropping("values are multiplied by 1 - p in eval", spec.Eval, 0, func(p *spec.Pass, x, _ *spec.Array) *spec.Array {
				return p.Scale(x, 1-p.Model.Dropout)
			}),
		},
	}
	DropoutOnResidual = &Family{
		ID: "dropout-on-residual", Area: "Dropout",
		Explanation: "Dropout acts on the branch alone: x + dropout(f(x)). Dropping the skip too erases part of the residual stream in every layer.",
		Fix:         "Apply dropout before the residual add.",
		Probe:       "In a class, a dropout moves the output when every branch gives 0.",
		Forms: []*Form{
			joining("dropout is applied after the residual add", func(p *spec.Pass, skip, branch *spec.Array, drop spec.Transform) *spec.Array {
				return drop(p, p.Add(skip, branch))
			}),
			joining("dropout is applied to the skip instead of the branch", func(p *spec.Pass, skip, branch *spec.Array, drop spec.Transform) *spec.Array {
				return p.Add(drop(p, skip), branch)
			}),
		},
	}
	DropoutBeforeSoftmax = &Family{
		ID: "dropout-before-softmax", Area: "Dropout",
		Explanation: "Attention's dropout acts on the weights. A score that is dropped to 0 is an ordinary score, and the others are scaled up, which sharpens attention in training only.",
		Fix:         "Take the softmax first, and then drop.",
		Probe:       "In a class, a dropout meets a tensor of queries by keys that holds negative values.",
	}
	DropoutMissing = &Family{
		ID: "dropout-site-missing", Area: "Dropout",
		Explanation: "PyTorch drops the attention weights, the feed-forward network's hidden layer, and each sublayer's output.",
		Fix:         "Apply dropout at each site named, at the rate asked for.",
		Probe:       "A class may have fewer sites. It has this fault if a rate that it is given or holds never acts.",
		Forms:       []*Form{dropping("dropout is not applied", 0, spec.Eval, func(_ *spec.Pass, x, _ *spec.Array) *spec.Array { return x })},
	}
)

var dropout = []*Family{DropoutInEval, DropoutUnscaled, DropoutOnResidual, DropoutBeforeSoftmax, DropoutMissing}

func dropping(what string, needs, never spec.Trait, drop func(p *spec.Pass, x, keep *spec.Array) *spec.Array) *Form {
	return fixed(what, spec.AtDropout, needs, func(s *spec.Steps) { s.Drop = drop }).unless(never)
}

func joining(what string, join func(p *spec.Pass, skip, branch *spec.Array, drop spec.Transform) *spec.Array) *Form {
	return &Form{What: what, At: spec.AtSublayer, Stage: numberedAs("dropout"), Change: func(s *spec.Steps, _ float64) { s.Join = join }}
}
