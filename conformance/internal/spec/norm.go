package spec

import (
	"cmp"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
)

// mainNorm returns the norm before the current layer's branch of that number, from 1, or else the one after its sum.
func (p *Pass) mainNorm(number int) *arch.Norm {
	for step, branch := range p.block.Branches() {
		if number--; number == 0 {
			return cmp.Or(branch.Before, step.Norm)
		}
	}
	return nil
}

// normStage applies a norm, which may be nil, and records its result.
func (p *Pass) normStage(n *arch.Norm, x *Array) *Array { return p.borrowedNorm(n, n, x) }

// borrowedNorm is normStage with the weights of owner.
func (p *Pass) borrowedNorm(n, owner *arch.Norm, x *Array) *Array {
	if n == nil {
		return x
	}
	return p.sequenceStage(n.Path, p.norm(n.Path, cmp.Or(owner, n), x))
}

// Norm applies the main norm of the current layer's branch of that number, from 1.
func (p *Pass) Norm(number int, x *Array) *Array {
	n := cmp.Or(p.mainNorm(number), &p.lastNorm)
	return p.norm(n.Path, n, x)
}

// PlainNorm normalises as the latest norm did, with no weight or bias.
func (p *Pass) PlainNorm(x *Array) *Array {
	n := p.lastNorm
	n.Path = ""
	return p.norm("norm", &n, x)
}

// NormAgain applies the latest norm once more, after its layer has ended.
func (p *Pass) NormAgain(x *Array) *Array {
	n := p.lastNorm
	n.Path = strings.TrimPrefix(n.Path, p.scope)
	return p.norm("norm", &n, x)
}

// norm normalises at a site. A norm with no path has no weights.
func (p *Pass) norm(site string, n *arch.Norm, x *Array) *Array {
	if p.usual.Eps, p.usual.Centre = n.Eps, (*Pass).Centre; n.RMS {
		p.usual.Centre = Identity
	}
	if p.usual.GainPlus = 0; n.Gain == arch.OffsetGain {
		p.usual.GainPlus = 1
	}
	ofHeads := p.Attention != nil && (n == p.Attention.QNorm || n == p.Attention.KNorm)
	traits := traitIf(n.Gain == arch.OffsetGain, Offset) | traitIf(n.RMS, Uncentred) | traitIf(ofHeads, HeadsNormed)
	s := p.steps(Site{Kind: AtNorm, Stage: site, Name: site, Role: arch.Normaliser, Traits: traits})
	if p.sumAs(s); s.Absent {
		return x
	}
	centred := s.Centre(p, x)
	if p.half != nil && !n.RMS && x.width() == 2 {
		centred = p.flipSigns(x, centred)
	}
	variance := s.Variance(p, x, centred)
	if s.Degrees != 0 {
		variance = p.Scale(variance, float64(x.width())/float64(x.width()-s.Degrees))
	}
	y := p.Div(centred, s.Spread(p, variance, s.Eps))
	if n.Path == "" {
		return y
	}
	if n.Width == p.Model.Width {
		p.lastNorm = *n
		p.lastNorm.Path = p.scope + n.Path
	}
	if n.Gain == arch.NoGain {
		return y
	}
	gain := p.weight(n.Path + ".weight")
	if s.GainPlus != 0 {
		gain = p.Shift(gain, s.GainPlus)
	}
	if s.Gain {
		y = p.Mul(y, gain)
	}
	if offset := p.bias(Site{Stage: site, Name: site + ".bias", Role: arch.Normaliser}, p.optional(n.Path+".bias")); offset != nil && s.Offset {
		y = p.Add(y, offset)
	}
	return y
}
