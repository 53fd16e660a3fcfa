package spec

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// layer is one encoder layer or, given a memory, one decoder layer. own is "src" or "tgt".
func (p *Pass) layer(x, memory *Array, own string) *Array {
	site := Site{Kind: AtLayer, Stage: "norm1", Name: "the norms"}
	branches := []Transform{func(p *Pass, x *Array) *Array { return p.attention("self_attn", x, x, own) }}
	if memory != nil {
		site.Traits = Cross
		branches = append(branches, func(p *Pass, x *Array) *Array {
			p.read(p.memoryLeaf())
			return p.attention("multihead_attn", x, memory, "memory")
		})
	}
	order := p.steps(site).NormOrder
	for i, branch := range append(branches, (*Pass).feedForward) {
		x = p.sublayer(i, memory != nil, x, numbered[order[i]-1].norm, branch)
	}
	return x
}

// numbered holds the names that belong to each sublayer.
var numbered = [3]struct{ norm, scale, dropout, residual string }{
	{"norm1", "scale1.weight", "dropout1", "residual1"},
	{"norm2", "scale2.weight", "dropout2", "residual2"},
	{"norm3", "scale3.weight", "dropout3", "residual3"},
}

func (p *Pass) sublayer(index int, decoder bool, x *Array, norm string, branch Transform) *Array {
	names := numbered[index]
	stage := "linear2"
	if index == 0 {
		stage = "self_attn"
	} else if index == 1 && decoder {
		stage = "multihead_attn"
	}
	s := p.steps(Site{Kind: AtSublayer, Stage: stage, Name: names.residual})
	normed := x
	if s.NormFirst {
		normed = p.sequenceStage(names.norm, p.norm(names.norm, norm, x))
	}
	y := branch(p, normed)
	if p.Config.LayerScale != "" {
		y = p.Mul(y, p.weight(names.scale))
	}
	y = s.Join(p, s.Skip(x, normed), y, func(p *Pass, x *Array) *Array { return p.dropout(names.dropout, x) })
	p.sequenceStage(names.residual, y)
	if s.NormFirst {
		return y
	}
	return p.sequenceStage(names.norm, p.norm(names.norm, norm, y))
}

// Norm applies the current layer's norm of that name.
func (p *Pass) Norm(name string, x *Array) *Array { return p.norm(name, name, x) }

// PlainNorm normalises with no weight or bias.
func (p *Pass) PlainNorm(x *Array) *Array { return p.norm("norm", "", x) }

// NormAgain applies the latest norm once more, after its layer has ended.
func (p *Pass) NormAgain(x *Array) *Array {
	return p.norm("norm", strings.TrimPrefix(p.lastNorm, p.scope), x)
}

// norm normalises at a site, with the weights of owner, if there is one.
func (p *Pass) norm(site, owner string, x *Array) *Array {
	s := p.steps(Site{Kind: AtNorm, Stage: site, Name: site})
	centred := s.Centre(p, x)
	variance := s.Variance(p, x, centred)
	if s.Degrees != 0 {
		variance = p.Scale(variance, float64(x.width())/float64(x.width()-s.Degrees))
	}
	y := p.Div(centred, s.Spread(p, variance, s.Eps))
	if owner == "" {
		return y
	}
	p.lastNorm = p.scope + owner
	if gain := p.weight(owner + ".weight"); s.Gain {
		y = p.Mul(y, gain)
	}
	if offset := p.bias(site, site+".bias", p.optional(owner+".bias")); offset != nil && s.Offset {
		y = p.Add(y, offset)
	}
	return y
}

func (p *Pass) feedForward(x *Array) *Array {
	if p.Config.NumExperts > 0 {
		return p.mixture(x)
	}
	return p.perceptron("", x)
}

// perceptron is the feed-forward network of a layer, or of the expert with this prefix.
func (p *Pass) perceptron(expert string, x *Array) *Array {
	stage := func(name string, x *Array) *Array {
		if expert != "" {
			return x
		}
		return p.sequenceStage(name, x)
	}
	linear := func(name string, x *Array) *Array {
		return stage(name, p.Linear(x, p.matrix(name, name+".weight", p.weight(expert+name+".weight")),
			p.bias(name, name+".bias", p.optional(expert+name+".bias"))))
	}
	site := Site{Kind: AtActivation, Stage: "activation", Name: p.Config.Activation}
	if site.Name != "relu" {
		site.Traits = Smooth
	}
	s := p.steps(site)
	var hidden *Array
	if p.Config.Activation == "swiglu" {
		activated, plain := s.Gate(linear("linear_gate", x), linear("linear1", x))
		hidden = p.Mul(p.Apply(s.Activation, activated), plain)
	} else {
		hidden = p.Apply(s.Activation, linear("linear1", x))
	}
	return linear("linear2", p.dropout("dropout", stage("activation", hidden)))
}

// mixture runs every expert on every token, and gives those not chosen a share of 0.
func (p *Pass) mixture(x *Array) *Array {
	experts := p.Config.NumExperts
	logits := p.sequenceStage("router", p.Linear(x, p.matrix("router", "router.weight", p.weight("router.weight")), nil))
	shares, chosen := p.Softmax(logits), p.Zeros(logits.Shape...)
	for start := 0; start < len(chosen.Data); start += experts {
		ranked := count(start, experts)
		slices.SortStableFunc(ranked, func(a, b int) int { return cmp.Compare(logits.Data[b], logits.Data[a]) })
		for _, at := range ranked[:p.Config.ExpertsPerToken] {
			chosen.Data[at] = 1
		}
	}
	shares = p.Mul(shares, chosen)
	if p.steps(Site{Kind: AtRouter, Stage: "router", Name: "router"}).Renormalise {
		shares = p.Div(shares, p.Sum(shares))
	}
	sum := p.Zeros(x.Shape...)
	for expert := range experts {
		y := p.perceptron("experts."+strconv.Itoa(expert)+".", x)
		sum = p.Add(sum, p.Mul(y, p.Take(shares, 2, []int{expert})))
	}
	return p.sequenceStage("experts", sum)
}

// matrix reads a weight through its site.
func (p *Pass) matrix(stage, name string, w *Array) *Array {
	site := Site{Kind: AtWeight, Stage: stage, Name: name}
	if w.Shape[0] != w.width() {
		site.Traits = Oblong
	}
	return p.steps(site).Read(p, w)
}

// bias reads a bias, which may be nil, through its site.
func (p *Pass) bias(stage, name string, b *Array) *Array {
	if b == nil {
		return nil
	}
	return p.steps(Site{Kind: AtBias, Stage: stage, Name: name}).Read(p, b)
}

// dropoutAt returns the step that drops at a site, given how to lay out the site's keep-mask.
func (p *Pass) dropoutAt(name string, layOut func(shape tensor.Shape, read func(to []float64, offset int)) *Array) Transform {
	if p.Config.Dropout == 0 {
		return Identity
	}
	site := Site{Kind: AtDropout, Stage: name, Name: name}
	if p.Config.Training {
		keep, drop := p.input("keep."+p.scope+name), p.steps(site).Drop
		return func(p *Pass, x *Array) *Array { return drop(p, x, layOut(keep.Shape, keep.reader(1))) }
	}
	site.Traits = Eval
	drop := p.steps(site).Drop
	return func(p *Pass, x *Array) *Array { return drop(p, x, nil) }
}

// dropout drops from a sequence.
func (p *Pass) dropout(name string, x *Array) *Array {
	return p.dropoutAt(name, func(shape tensor.Shape, read func([]float64, int)) *Array {
		keep := p.unset(shape...)
		read(keep.Data, 0)
		return p.enter(p.layout, keep)
	})(p, x)
}

// attentionDropout returns the step that drops from the attention weights in hand.
func (p *Pass) attentionDropout(name string, d Dims) Transform {
	return p.dropoutAt(name, func(shape tensor.Shape, read func([]float64, int)) *Array {
		p.require(shape.Equal([]int{d.Batch, d.Heads, d.Queries, d.Keys}), "a keep-mask does not fit", shape, p.Scores.Shape())
		return p.byRow(func(row []float64, slice, query int) { read(row, (slice*d.Queries+query)*d.Keys) })
	})
}

// count returns n integers from first up.
func count(first, n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = first + i
	}
	return numbers
}
