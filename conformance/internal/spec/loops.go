package spec

import (
	"maps"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// generate decodes greedily, by running the whole sequence again for each token.
func generate(c *Case, options Options) *Result {
	step := *c
	step.Inputs, options.Stages = maps.Clone(c.Inputs), false
	prompt := (&Pass{c: c}).input("input_ids")
	batch, length := prompt.Shape[0], prompt.width()
	if step.Config.Chunks == nil {
		step.Config.Chunks = []int{length}
	}
	result := &Result{Tensors: map[string]tensor.Tensor[float64]{}}
	tokens := Zeros(batch, c.Config.Generate)
	for made := range c.Config.Generate {
		forward := answer(&step, options)
		result.Work += forward.Work
		logits, vocabulary := forward.Tensors[suite.Output].Data, c.Model.Head.Out
		ids := &Array{Shape: tensor.Shape{batch, length + made + 1}}
		for example := range batch {
			last := logits[((example+1)*(length+made)-1)*vocabulary:][:vocabulary]
			chosen := tokens.Data[example*c.Config.Generate:][:made+1]
			chosen[made] = float64(max(slices.Index(last, slices.Max(last)), 0))
			ids.Data = slices.Concat(ids.Data, prompt.Data[example*length:][:length], chosen)
		}
		step.Inputs["input_ids"] = ids
		step.Config.Chunks = append(slices.Clone(step.Config.Chunks), 1)
	}
	result.keep(suite.Output, tokens)
	return result
}

// crossEntropy returns the mean loss over the targets that are not ignored.
func (p *Pass) crossEntropy(logits *Array) *Array {
	shifted := p.Sub(logits, p.top(logits))
	logShares := p.Sub(shifted, p.Apply(logarithm, p.Sum(p.Apply(exponential, shifted))))

	targets, wanted, classes, counted := p.input("targets"), p.Zeros(logits.Shape...), logits.width(), 0
	p.require(targets.Shape.Equal(logits.Shape[:2]), "the targets do not fit", targets.Shape, logits.Shape)
	for token, target := range targets.Data {
		if int64(target) == p.Config.IgnoredTarget() {
			continue
		}
		p.require(target >= 0 && int(target) < classes, "a target is out of range", []int{int(target)}, logits.Shape)
		counted++
		for class := range classes {
			wanted.Data[token*classes+class] = p.Config.LabelSmoothing / float64(classes)
		}
		wanted.Data[token*classes+int(target)] += 1 - p.Config.LabelSmoothing
	}
	total := p.Sum(p.Reshape(p.Sum(p.Mul(logShares, wanted)), len(targets.Data)))
	return p.Reshape(p.Scale(total, -1/float64(counted)))
}

// train takes steps of Adam on one batch. Its output is the loss before each step.
func train(c *Case, options Options) *Result {
	config, step := c.Config, *c
	step.Weights, step.Config.Gradients = maps.Clone(c.Weights), true
	options.Gradients, options.Stages = true, false
	p := &Pass{options: options}
	lr, beta1, beta2, eps := config.Adam()
	names := slices.Sorted(maps.Keys(c.Weights))
	means, squares := map[string][]float64{}, map[string][]float64{}
	for name, w := range c.Weights {
		means[name], squares[name] = make([]float64, len(w.Data)), make([]float64, len(w.Data))
	}

	result, losses := &Result{Tensors: map[string]tensor.Tensor[float64]{}}, Zeros(config.Steps)
	for done := range config.Steps {
		forward := answer(&step, options)
		result.Work += forward.Work
		loss := forward.Tensors["loss"].Data
		p.require(len(loss) == 1, "an optimizer needs a loss", nil, nil)
		losses.Data[done] = loss[0]
		taken := float64(done + 1)
		progress := taken / float64(max(config.Warmup, 1))
		rate := lr * min(progress, 1)
		if config.Schedule != "" {
			rate = lr * min(progress, 1/math.Sqrt(progress))
		}
		meanBias, squareBias := 1-math.Pow(beta1, taken), 1-math.Pow(beta2, taken)
		for _, name := range names {
			w, mean, square := slices.Clone(step.Weights[name].Data), means[name], squares[name]
			for i, g := range forward.Tensors["grad."+name].Data {
				if config.Optimizer == "adamw" {
					w[i] *= 1 - rate*config.WeightDecay
				} else {
					g += config.WeightDecay * w[i]
				}
				mean[i] = p.round(beta1*mean[i] + (1-beta1)*g)
				square[i] = p.round(beta2*square[i] + (1-beta2)*g*g)
				w[i] = p.round(w[i] - rate*mean[i]/meanBias/(math.Sqrt(square[i]/squareBias)+eps))
			}
			step.Weights[name] = &Array{Shape: c.Weights[name].Shape, Data: w}
		}
	}
	result.keep(suite.Output, losses)
	for _, name := range names {
		result.keep("trained."+name, step.Weights[name])
	}
	return result
}
