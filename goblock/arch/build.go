package arch

import (
	"cmp"
	"math"
	"strconv"
)

// Model returns the model that c stands for. Check c with Resolve first.
func (c Config) Model() *Model {
	c = c.filled()
	m := &Model{Width: c.DModel, BatchFirst: c.BatchFirst, Dropout: c.Dropout}
	switch c.Kind {
	case AttentionOnly:
		alone := Branch{Attention: c.attention(SelfAttention, place{})}
		m.Body.Blocks = []Block{{Steps: []Step{{Branches: []Branch{alone}, NoSkip: true}}}}
	case EncoderLayer, DecoderLayer:
		m.Body.Blocks = []Block{c.block("", place{decodes: c.decodes()})}
	case Transformer, Seq2Seq:
		m.Encoder, m.Body = new(c.stack("encoder", c.Layers, false)), c.stack("decoder", c.DecoderLayers, true)
	default:
		m.Body = c.stack("", c.Layers, c.decodes())
	}
	if c.takesTokens() {
		m.Embedding = c.embedding()
	}
	if m.Body.Causal = c.Kind == GPT || c.Kind == Seq2Seq; m.Body.Causal && !c.NoHead {
		m.Head = &Head{Linear{at("head"), c.DModel, c.Vocab, c.hasBias("head")}, c.TieWeights, c.HeadScale, c.LogitCap}
	}
	return m
}

// place is where a layer stands.
type place struct {
	stack   string
	index   int
	decodes bool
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
		e.Positions, e.Offset, e.SkipPadding = &Table{at("embed_positions"), c.PositionOffset + c.Context}, c.PositionOffset, c.SkipPadding
	}
	if c.TokenTypes > 0 {
		e.Types = &Table{at("embed_types"), c.TokenTypes}
	}
	if c.Kind == BERT || c.EmbedNorm {
		e.Norm = c.norm("embed_norm")
	}
	return e
}

func (c Config) stack(path string, depth int, decodes bool) Stack {
	s := Stack{Node: at(path)}
	for index := range depth {
		s.Blocks = append(s.Blocks, c.block(Join(path, "layers", strconv.Itoa(index)), place{path, index, decodes}))
	}
	if c.FinalNorm {
		s.Norm = c.norm("norm")
	}
	return s
}

func (c Config) block(path string, where place) Block {
	branches := []Branch{{Attention: c.attention(SelfAttention, where)}}
	if where.decodes {
		branches = append(branches, Branch{Attention: c.attention(CrossAttention, where)})
	}
	b := Block{Node: at(path)}
	for i, branch := range append(branches, c.feedForward()) {
		number := strconv.Itoa(i + 1)
		step := Step{Node: at("residual" + number)}
		switch branch.Dropout = at("dropout" + number); {
		case !c.NormFirst:
			step.Norm = c.norm("norm" + number)
		case c.BranchNorm == "after":
		case c.Parallel == "shared":
			branch.Before = c.norm("norm1")
		default:
			branch.Before = c.norm("norm" + number)
		}
		if c.BranchNorm != "" {
			branch.After = c.norm("post_norm" + number)
		}
		branch.Scale = c.scale("scale" + number)
		if c.Parallel == "" || i == 0 {
			b.Steps = append(b.Steps, step)
		}
		last := &b.Steps[len(b.Steps)-1]
		last.Branches = append(last.Branches, branch)
	}
	return b
}

func (c Config) norm(path string) *Norm {
	return &Norm{Node: at(path), Width: c.DModel, RMS: c.RMSNorm, Eps: c.Eps, Gain: c.Gain, Bias: c.hasBias("norm") && !c.RMSNorm && c.Gain != NoGain}
}

func (c Config) attention(part Part, where place) *Attention {
	path := string(part)
	a := &Attention{
		Node: at(path), Cross: part == CrossAttention, Heads: c.Heads, KVHeads: c.KVHeads, HeadWidth: c.HeadDim, Bias: c.hasBias("qkv"),
		Scale: c.AttentionScale, Cap: c.ScoreCap, Out: Linear{at(path + ".out_proj"), c.Heads * c.HeadDim, c.DModel, c.hasBias("out")},
	}
	if c.QKNorm != "" {
		inner := c
		inner.RMSNorm, inner.Eps = c.QKNormKind == "rms" || c.QKNormKind == "" && c.RMSNorm, cmp.Or(c.QKNormEps, c.Eps)
		if inner.Gain = cmp.Or(c.QKNormGain, c.Gain); inner.Gain == "weight" {
			inner.Gain = ""
		}
		a.QNorm, a.KNorm = inner.norm(path+".q_norm"), inner.norm(path+".k_norm")
		if a.QNorm.Width, a.KNorm.Width = c.HeadDim, c.HeadDim; c.QKNorm == "whole" {
			a.QNorm.Width, a.KNorm.Width = a.Rows()[0], a.Rows()[1]
		}
	}
	if a.Cross { // positions in two sequences say nothing of each other
		return a
	}

	if c.WindowLayers == "" || c.WindowLayers[where.index%len(c.WindowLayers)] == '1' {
		a.Window = c.Window
	}
	if c.RoPE != "" {
		a.Rotary = &Rotary{Pairing: c.RoPE, Base: c.RoPEBase, Width: c.rotaryWidth(), Scaling: c.scaling()}
		if a.Window > 0 && c.WindowRoPEBase > 0 {
			a.Rotary.Base, a.Rotary.Scaling = c.WindowRoPEBase, Scaling{}
		}
	}
	if a.ALiBi = c.ScoreBias == "alibi"; c.ScoreBias != "" && !a.ALiBi {
		causal := c.ScoreBias == "relative_causal" || c.Kind == Seq2Seq && where.decodes
		a.Relative = &Relative{at(Join(where.stack, "relative_bias")), c.buckets(), cmp.Or(c.RelativeDistance, 128), causal}
	}
	return a
}

func (c Config) feedForward() Branch {
	mlp := MLP{
		Node: at("activation"), Activation: Function(c.Activation), Dropout: at("dropout"),
		Up:   Linear{at("linear1"), c.DModel, c.FeedForward, c.hasBias("up")},
		Down: Linear{at("linear2"), c.FeedForward, c.DModel, c.hasBias("down")},
	}
	if function, gated := gates[c.Activation]; gated {
		mlp.Activation, mlp.Gate = function, &Linear{at("linear_gate"), c.DModel, c.FeedForward, c.hasBias("up")}
	}
	if c.Experts == 0 {
		return Branch{MLP: &mlp}
	}
	router := Linear{Node: at("router"), In: c.DModel, Out: c.Experts}
	return Branch{Mixture: &Mixture{at("experts"), router, mlp, c.ExpertsPerToken, c.Routing == "plain"}}
}
