package spec

import (
	"math"
	"strconv"

	"github.com/torchparity/torchparity/conformance/suite"
)

// model computes the output of whatever the configuration describes.
func (p *Pass) model() *Array {
	c := p.Config
	if c.IsModel() {
		p.layout = &p.usual
		x := p.stack(p.embed(), nil, "src", c.NumLayers)
		if c.Layer == suite.BERT {
			return x
		}
		return p.Linear(x, p.matrix("head", "head.weight", p.tokenWeight("head", Head)), nil)
	}

	setting := "batch_first=" + strconv.FormatBool(c.BatchFirst)
	p.layout = p.steps(Site{Kind: AtLayout, Stage: "self_attn", Name: setting})
	switch c.Layer {
	case suite.Encoder, suite.EncoderStack:
		return p.leave(p.stack(p.sequence("src"), nil, "src", c.NumLayers))
	case suite.Decoder, suite.DecoderStack:
		memory := p.enter(p.steps(Site{Kind: AtLayout, Stage: "multihead_attn", Name: "memory with " + setting}), p.input("memory"))
		return p.leave(p.stack(p.sequence("tgt"), memory, "tgt", c.NumLayers))
	}
	memory := p.within("encoder", func() *Array { return p.stack(p.sequence("src"), nil, "src", c.NumLayers) })
	return p.leave(p.within("decoder", func() *Array { return p.stack(p.sequence("tgt"), memory, "tgt", c.DecoderLayers()) }))
}

func (p *Pass) sequence(name string) *Array {
	p.read(name)
	return p.enter(p.layout, p.input(name))
}

// memoryLeaf returns the input whose gradient comes through cross-attention.
func (p *Pass) memoryLeaf() string {
	if p.Config.Layer == suite.Transformer {
		return "src"
	}
	return "memory"
}

func (p *Pass) enter(layout *Steps, x *Array) *Array {
	p.require(len(x.Shape) == 3 && len(x.Data) > 0, "a sequence has three axes, none of them empty", x.Shape, nil)
	if layout.BatchFirst {
		return x
	}
	return layout.Enter(p, x)
}

func (p *Pass) leave(x *Array) *Array {
	if p.layout.BatchFirst {
		return x
	}
	return p.layout.Leave(p, x)
}

// within runs a submodule, and records its output as a stage.
func (p *Pass) within(name string, run func() *Array) *Array {
	outer := p.scope
	p.scope += name + "."
	y := run()
	p.scope = outer
	return p.sequenceStage(name, y)
}

// stack runs that many layers, or with 0 a layer by itself, and then any final norm.
func (p *Pass) stack(x, memory *Array, own string, layers int) *Array {
	if layers == 0 {
		x = p.layer(x, memory, own)
	}
	for index := range layers {
		x = p.within("layers."+strconv.Itoa(index), func() *Array { return p.layer(x, memory, own) })
	}
	site := Site{Kind: AtFinalNorm, Stage: "norm", Name: "norm"}
	if p.Config.FinalNorm {
		site.Traits = Present
	}
	return p.steps(site).Finish(p, x)
}

func (p *Pass) finalNorm(x *Array) *Array {
	if !p.Config.FinalNorm {
		return x
	}
	return p.sequenceStage("norm", p.Norm("norm", x))
}

// tokenWeight returns the matrix of "embed_tokens" or "head", which may be one and the same.
func (p *Pass) tokenWeight(user string, traits Trait) *Array {
	if !p.Config.TieWeights {
		return p.weight(user + ".weight")
	}
	return p.steps(Site{Kind: AtTiedWeight, Stage: user, Name: user, Traits: traits}).Read(p, p.weight("embed_tokens.weight"))
}

func (p *Pass) embed() *Array {
	c, ids := p.Config, p.input("input_ids")
	p.require(len(ids.Shape) == 2 && len(ids.Data) > 0, "input_ids has two axes, none of them empty", ids.Shape, nil)
	x := p.lookUp(p.tokenWeight("embed_tokens", 0), ids)
	if c.ScaleEmbeddings {
		x = p.Scale(x, math.Sqrt(float64(c.DModel)))
	}
	if types := p.c.Inputs["token_type_ids"]; c.Layer == suite.BERT {
		if types == nil {
			types = p.Zeros(ids.Shape...)
		}
		x = p.Add(x, p.lookUp(p.weight("embed_types.weight"), types))
	}
	if c.Positions != "none" {
		positions := p.positions("embed_positions", "embed_positions", ids.width())
		if c.Positions == "sinusoidal" {
			x = p.Add(x, p.sinusoids(positions))
		} else {
			x = p.Add(x, p.Take(p.weight("embed_positions.weight"), 0, positions))
		}
	}
	if c.Layer == suite.BERT {
		x = p.Norm("embed_norm", x)
	}
	return p.stage("embed", x)
}

func (p *Pass) lookUp(table, ids *Array) *Array {
	rows := make([]int, len(ids.Data))
	for i, id := range ids.Data {
		rows[i] = int(id)
	}
	return p.Reshape(p.Take(table, 0, rows), ids.Shape[0], ids.width(), table.width())
}

func (p *Pass) sinusoids(positions []int) *Array {
	width := p.Config.DModel
	table := p.Zeros(len(positions), width)
	for i := range table.Data {
		feature := i % width
		angle := p.angle(positions[i/width], math.Pow(10000, -float64(feature-feature%2)/float64(width)))
		if table.Data[i] = math.Sin(angle); feature%2 == 1 {
			table.Data[i] = math.Cos(angle)
		}
	}
	return table
}
