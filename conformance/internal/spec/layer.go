package spec

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// layer runs one block. own is "src" or "tgt", and memory may be nil.
func (p *Pass) layer(block *arch.Block, x, memory *Array, own string) *Array {
	p.block = block
	s := p.steps(Site{Kind: AtLayer, Stage: "norm1", Name: "the norms", Traits: traitIf(memory != nil, Cross)})
	number, streams := 0, Streams{Layer: x, Sum: x, Branch: x, Unnormed: x}
	for i := range block.Steps {
		step := &block.Steps[i]
		streams.Step = streams.Sum
		for j := range step.Branches {
			branch := &step.Branches[j]
			p.usual.NormFirst = branch.Before != nil
			traits := traitIf(number > 0, Later) | traitIf(j > 0, Beside)
			around := p.steps(Site{Kind: AtSublayer, Stage: lastStage(branch), Name: "residual" + strconv.Itoa(number+1), Traits: traits})
			norm, owner := p.mainNorm(number+1), p.mainNorm(cmp.Or(around.Borrow, s.NormOrder[number]))
			number++

			input := around.Source(streams)
			if around.NormFirst && !around.Unnormed {
				input = p.borrowedNorm(norm, owner, input)
			}
			base := around.Base(streams)
			if streams.Branch = p.branch(branch, input, memory, own); step.NoSkip {
				return streams.Branch
			}
			if j == 0 {
				base = around.Skip(base, input)
			}
			streams.Sum = around.Join(p, base, streams.Branch, func(p *Pass, x *Array) *Array { return p.dropout(branch.Dropout.Path, x) })
			if j == len(step.Branches)-1 {
				if streams.Unnormed = p.sequenceStage(step.Path, streams.Sum); !around.NormFirst {
					streams.Sum = p.borrowedNorm(norm, owner, streams.Sum)
				}
			}
		}
	}
	return streams.Sum
}

// branch runs a branch, but for the norm before it and its dropout.
func (p *Pass) branch(b *arch.Branch, x, memory *Array, own string) *Array {
	switch {
	case b.Mixture != nil:
		x = p.mixture(b.Mixture, x)
	case b.MLP != nil:
		x = p.perceptron("", b.MLP, x)
	case b.Attention.Cross:
		p.read(p.memoryLeaf())
		x = p.attention(b.Attention, x, memory, "memory")
	default:
		x = p.attention(b.Attention, x, x, own)
	}
	if x = p.normStage(b.After, x); b.Scale != nil {
		x = p.Mul(x, p.weight(b.Scale.Path+".weight"))
	}
	return x
}

// lastStage returns the submodule that ends a branch's body.
func lastStage(b *arch.Branch) string {
	switch {
	case b.Mixture != nil:
		return b.Mixture.Expert.Down.Path
	case b.MLP != nil:
		return b.MLP.Down.Path
	}
	return b.Attention.Path
}

// linear applies a matrix and any bias of the layer, or of the expert with this prefix, through their sites.
func (p *Pass) linear(stage, expert string, l *arch.Linear, role arch.Role, x *Array) *Array {
	weight := p.matrix(Site{Stage: stage, Name: l.Path + ".weight", Role: role}, p.weight(expert+l.Path+".weight"))
	return p.Linear(x, weight, p.bias(Site{Stage: stage, Name: l.Path + ".bias", Role: role}, p.optional(expert+l.Path+".bias")))
}

// matrix reads a weight through its site.
func (p *Pass) matrix(site Site, w *Array) *Array {
	site.Kind, site.Traits = AtWeight, site.Traits|traitIf(w.Shape[0] != w.width(), Oblong)
	s := p.steps(site)
	p.sumAs(s)
	return s.Read(p, w)
}

// bias reads a bias, which may be nil, through its site.
func (p *Pass) bias(site Site, b *Array) *Array {
	if site.Kind = AtBias; b == nil {
		return nil
	}
	return p.steps(site).Read(p, b)
}

// dropoutAt returns the step that drops at a site, given how to lay out the site's keep-mask.
func (p *Pass) dropoutAt(name string, traits Trait, layOut func(shape tensor.Shape, read func(to []float64, offset int)) *Array) Transform {
	if p.Model.Dropout == 0 {
		return Identity
	}
	site := Site{Kind: AtDropout, Stage: name, Name: name, Traits: traits}
	if p.Config.Training {
		keep, drop := p.input("keep."+p.scope+name), p.steps(site).Drop
		return func(p *Pass, x *Array) *Array { return drop(p, x, layOut(keep.Shape, keep.reader(1))) }
	}
	site.Traits |= Eval
	drop := p.steps(site).Drop
	return func(p *Pass, x *Array) *Array { return drop(p, x, nil) }
}

// dropout drops from a sequence.
func (p *Pass) dropout(name string, x *Array) *Array {
	return p.dropoutAt(name, 0, func(shape tensor.Shape, read func([]float64, int)) *Array {
		keep := p.unset(shape...)
		read(keep.Data, 0)
		return p.enter(p.layout, keep)
	})(p, x)
}

// attentionDropout returns the step that drops from the attention weights in hand.
func (p *Pass) attentionDropout(name string, d Dims) Transform {
	return p.dropoutAt(name, Weights, func(shape tensor.Shape, read func([]float64, int)) *Array {
		p.require(shape.Equal([]int{d.Batch, d.Heads, d.Queries, d.Keys}), "a keep-mask does not fit", shape, p.Scores.Shape())
		return p.byRow(func(row []float64, slice, query int) { read(row, (slice*d.Queries+query)*d.Keys) })
	})
}

// Count returns n integers from first up.
func Count(first, n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = first + i
	}
	return numbers
}

// perceptron is the feed-forward network of a layer, or of the expert with this prefix.
func (p *Pass) perceptron(expert string, m *arch.MLP, x *Array) *Array {
	stage := func(name string, x *Array) *Array {
		if expert != "" {
			return x
		}
		return p.sequenceStage(name, x)
	}
	linear := func(l *arch.Linear, role arch.Role, x *Array) *Array {
		return stage(l.Path, p.linear(l.Path, expert, l, role, x))
	}
	p.usual.Activation = activations[m.Activation]
	s := p.steps(Site{Kind: AtActivation, Stage: m.Path, Name: p.Config.Activation, Traits: traitIf(m.Activation == "gelu" || m.Activation == "gelu_tanh", Smooth)})
	var hidden *Array
	if m.Gate != nil {
		activated, plain := s.Gate(linear(m.Gate, arch.Gate, x), linear(&m.Up, arch.Up, x))
		hidden = p.Mul(p.Apply(s.Activation, activated), plain)
	} else {
		hidden = p.Apply(s.Activation, linear(&m.Up, arch.Up, x))
	}
	return linear(&m.Down, arch.Down, p.dropout(m.Dropout.Path, stage(m.Path, hidden)))
}

// mixture runs every expert on every token, and gives those not chosen a share of 0.
func (p *Pass) mixture(m *arch.Mixture, x *Array) *Array {
	router, experts := m.Router.Path, m.Router.Out
	logits := p.sequenceStage(router, p.linear(router, "", &m.Router, arch.Router, x))
	p.usual.Renormalise, p.usual.PerToken = !m.Plain, m.PerToken
	s := p.steps(Site{Kind: AtRouter, Stage: router, Name: router, Traits: traitIf(m.Plain, Plain)})
	shares, chosen := s.Shares(p, logits), p.Zeros(logits.Shape...)
	for start := 0; start < len(chosen.Data); start += experts {
		ranked := Count(start, experts)
		slices.SortStableFunc(ranked, func(a, b int) int { return cmp.Compare(logits.Data[b], logits.Data[a]) })
		tie := 2 * p.tie(logits.Data[start:][:experts]) // both logits move
		if last := s.PerToken - 1; last+1 < experts && logits.Data[ranked[last]]-logits.Data[ranked[last+1]] < tie {
			ranked[last] = ranked[last+1]
		}
		for _, at := range ranked[:min(s.PerToken, experts)] {
			chosen.Data[at] = 1
		}
	}
	shares = p.Mul(shares, chosen)
	if s.Renormalise {
		shares = p.Div(shares, p.Sum(shares))
	}
	sum := p.Zeros(x.Shape...)
	for expert := range experts {
		y := p.perceptron(m.Path+"."+strconv.Itoa(expert)+".", &m.Expert, x)
		sum = p.Add(sum, p.Mul(y, p.Take(shares, 2, []int{expert})))
	}
	return p.sequenceStage(m.Path, sum)
}
