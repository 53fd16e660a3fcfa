package arch

import (
	"errors"
	"fmt"
	"slices"
)

// Functions lists the activations.
var Functions = []Function{"relu", "gelu", "gelu_tanh", "silu", "relu_squared"}

// Validate reports the first part of a model that does not fit the others. A model from a resolved Config is valid.
func (m *Model) Validate() error {
	v := validation{width: m.Width}
	v.require(m.Dropout >= 0 && m.Dropout <= 1, "the dropout must lie between 0 and 1")
	if e := m.Embedding; e != nil {
		v.require(m.BatchFirst, "a model of tokens is batch first")
		v.require(e.Positions == nil || e.Context > 0 && e.Offset >= 0 && e.Offset+e.Context <= e.Positions.Rows, "the context must fit the table of positions")
		v.require(!e.SkipPadding || e.Positions != nil && e.Offset > 0 && !m.Body.Causal, "skipping padding needs learned positions with an offset, and no cache")
		v.norm(e.Norm, m.Width)
	}
	if h := m.Head; h != nil {
		v.require(h.In == m.Width && (!h.Tied || m.Embedding != nil && h.Out == m.Embedding.Tokens.Rows), "the head does not fit")
	}
	paths := map[string]bool{}
	for _, s := range m.Stacks() {
		v.require(len(s.Blocks) > 0, "a stack needs a block")
		v.norm(s.Norm, m.Width)
		for i := range s.Blocks {
			b := &s.Blocks[i]
			v.at = b.Path
			v.require(!paths[b.Path], "two blocks have the same path")
			paths[b.Path] = true
			v.require(b.Decodes() == s.Blocks[0].Decodes() && (!b.Decodes() || s == &m.Body && (m.Embedding == nil || m.Encoder != nil)), "there is no memory to attend to")
			v.block(b)
		}
	}
	if v.problem != nil {
		return v.problem
	}
	v.at = ""
	v.require(m.Encoder == nil || m.Body.Blocks[0].Decodes(), "nothing attends to the encoder")
	for _, p := range m.Params() {
		v.at = p.Path
		v.require(slices.Min(p.Shape) > 0, "it cannot have the shape "+p.Shape.String())
	}
	return v.problem
}

type validation struct {
	width   int
	at      string
	problem error
}

func (v *validation) require(holds bool, problem string) {
	if holds || v.problem != nil {
		return
	}
	if v.problem = errors.New(problem); v.at != "" {
		v.problem = fmt.Errorf("%s: %w", v.at, v.problem)
	}
}

func (v *validation) norm(n *Norm, width int) {
	v.require(n == nil || n.Width == width && n.Eps >= 0, "a norm has the wrong width, or an eps below 0")
	v.require(n == nil || n.Gain == "" || n.Gain == OffsetGain || n.Gain == NoGain && !n.Bias, "a norm has an unknown gain, or a bias and no gain")
}

func (v *validation) block(b *Block) {
	v.require(len(b.Steps) > 0, "a block needs a step")
	v.require(!slices.ContainsFunc(b.Steps, func(s Step) bool { return len(s.Branches) == 0 }), "a step needs a branch")
	for step, branch := range b.Branches() {
		for _, n := range []*Norm{branch.Before, branch.After, step.Norm} {
			v.norm(n, v.width)
		}
		v.require(branch.Scale == nil || branch.Scale.Size == 1 || branch.Scale.Size == v.width, "a scale has the wrong size")
		switch a, mlp, mixture := branch.Attention, branch.MLP, branch.Mixture; {
		case a != nil && mlp == nil && mixture == nil:
			v.attention(a)
		case a == nil && mlp != nil && mixture == nil:
			v.mlp(mlp)
		case a == nil && mlp == nil && mixture != nil:
			v.require(mixture.Router.In == v.width && mixture.PerToken > 0 && mixture.PerToken <= mixture.Router.Out, "the router does not fit")
			v.mlp(&mixture.Expert)
		default:
			v.require(false, "a branch needs exactly one body")
		}
	}
}

func (v *validation) attention(a *Attention) {
	v.require(a.KVHeads > 0 && a.Heads%a.KVHeads == 0, "the key heads must divide the heads")
	v.require(a.Out.In == a.Heads*a.HeadWidth && a.Out.Out == v.width, "out_proj does not fit")
	v.require(!a.Cross || a.Rotary == nil && !a.ALiBi && a.Relative == nil && a.Window == 0, "cross-attention has no positions")
	v.require(a.Window >= 0 && a.Cap >= 0, "a window or a cap is below 0")
	for part, n := range []*Norm{a.QNorm, a.KNorm} {
		if n != nil && n.Width != a.HeadWidth {
			v.norm(n, a.Rows()[part])
		} else {
			v.norm(n, a.HeadWidth)
		}
	}
	if r := a.Rotary; r != nil {
		v.require(r.Width > 0 && r.Width <= a.HeadWidth && r.Width%2 == 0 && r.Base > 0, "RoPE needs an even width within a head, and a base above 0")
		s := r.Scaling
		v.require(s == Scaling{} || s.Factor > 0 && (s.Kind == "linear" || (s.Kind == "llama3" || s.Kind == "yarn") && s.Context > 0 && s.Low > 0 && s.Low < s.High),
			"RoPE's scaling is unknown, or lacks a value")
	}
	v.require(a.Relative == nil || a.Relative.Buckets >= 4 && a.Relative.Distance > a.Relative.Buckets/2, "a relative bias has too few buckets, or too many")
}

func (v *validation) mlp(m *MLP) {
	v.require(slices.Contains(Functions, m.Activation), fmt.Sprintf("the activation must be one of %q", Functions))
	v.require(m.Up.In == v.width && m.Up.Out == m.Down.In && m.Down.Out == v.width &&
		(m.Gate == nil || m.Gate.In == v.width && m.Gate.Out == m.Up.Out), "the feed-forward network's matrices do not fit")
}
