package spec

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/torchparity/torchparity/goblock/arch"
)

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
