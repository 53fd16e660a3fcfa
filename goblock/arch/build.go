package arch

import (
	"math"
	"strconv"
)

// Model returns the model that c stands for. Check c with Resolve first.
func (c Config) Model() *Model {
	c = c.filled()
	m := &Model{Width: c.DModel, BatchFirst: c.BatchFirst, Dropout: c.Dropout}
	switch c.Kind {
	case EncoderLayer, DecoderLayer:
		m.Body.Blocks = []Block{c.block("", c.Kind == DecoderLayer)}
	case Transformer:
		m.Encoder, m.Body = new(c.stack("encoder", c.Layers, false)), c.stack("decoder", c.DecoderLayers, true)
	default:
		m.Body = c.stack("", c.Layers, c.Kind == Decoder)
	}
	if c.takesTokens() {
		m.Embedding = c.embedding()
	}
	if m.Body.Causal = c.Kind == GPT; c.Kind == GPT && !c.NoHead {
		m.Head = &Head{Linear: Linear{Node: at("head"), In: c.DModel, Out: c.Vocab}, Tied: c.TieWeights}
	}
	return m
}

func at(path string) Node { return Node{Path: path} }

func (c Config) embedding() *Embedding {
	e := &Embedding{Node: at("embed"), Tokens: Table{at("embed_tokens"), c.Vocab}, Scale: 1, Context: c.Context, Sinusoidal: c.Positions == Sinusoidal}
	if c.ScaleEmbeddings {
		e.Scale = math.Sqrt(float64(c.DModel))
	}
	if c.HasPadToken {
		e.Pad = &c.PadToken
	}
	if c.Positions == Learned {
		e.Positions = &Table{at("embed_positions"), c.Context}
	}
	if c.TokenTypes > 0 {
		e.Types = &Table{at("embed_types"), c.TokenTypes}
	}
	if c.Kind == BERT {
		e.Norm = c.norm("embed_norm")
	}
	return e
}

func (c Config) stack(path string, depth int, decodes bool) Stack {
	s := Stack{Node: at(path)}
	for index := range depth {
		s.Blocks = append(s.Blocks, c.block(Join(path, "layers", strconv.Itoa(index)), decodes))
	}
	if c.FinalNorm {
		s.Norm = c.norm("norm")
	}
	return s
}

func (c Config) block(path string, decodes bool) Block {
	branches := []Branch{{Attention: c.attention(SelfAttention)}}
	if decodes {
		branches = append(branches, Branch{Attention: c.attention(CrossAttention)})
	}
	b := Block{Node: at(path)}
	for i, branch := range append(branches, c.feedForward()) {
		number := strconv.Itoa(i + 1)
		step := Step{Node: at("residual" + number)}
		if branch.Dropout = at("dropout" + number); c.NormFirst {
			branch.Before = c.norm("norm" + number)
		} else {
			step.Norm = c.norm("norm" + number)
		}
		switch c.LayerScale {
		case PerChannel:
			branch.Scale = &Scale{at("scale" + number), c.DModel}
		case Scalar:
			branch.Scale = &Scale{at("scale" + number), 1}
		}
		step.Branches = []Branch{branch}
		b.Steps = append(b.Steps, step)
	}
	return b
}

func (c Config) norm(path string) *Norm {
	return &Norm{Node: at(path), Width: c.DModel, RMS: c.RMSNorm, Eps: c.Eps, Bias: !c.NoBias && !c.RMSNorm}
}

func (c Config) attention(part Part) *Attention {
	a := &Attention{
		Node: at(string(part)), Cross: part == CrossAttention, Heads: c.Heads, KVHeads: c.KVHeads, HeadWidth: c.HeadDim, Bias: !c.NoBias,
		Out: Linear{at(string(part) + ".out_proj"), c.Heads * c.HeadDim, c.DModel, !c.NoBias},
	}
	if c.RoPE != "" && !a.Cross {
		a.Rotary = &Rotary{Pairing: c.RoPE, Base: c.RoPEBase}
	}
	return a
}

func (c Config) feedForward() Branch {
	mlp := MLP{
		Node: at("activation"), Activation: Function(c.Activation), Dropout: at("dropout"),
		Up:   Linear{at("linear1"), c.DModel, c.FeedForward, !c.NoBias},
		Down: Linear{at("linear2"), c.FeedForward, c.DModel, !c.NoBias},
	}
	if c.Activation == SwiGLU {
		mlp.Activation, mlp.Gate = "silu", &Linear{at("linear_gate"), c.DModel, c.FeedForward, !c.NoBias}
	}
	if c.Experts == 0 {
		return Branch{MLP: &mlp}
	}
	return Branch{Mixture: &Mixture{at("experts"), Linear{Node: at("router"), In: c.DModel, Out: c.Experts}, mlp, c.ExpertsPerToken}}
}
