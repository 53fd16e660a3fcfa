package spec

import (
	"cmp"
	"math"
	"strconv"

	"github.com/torchparity/torchparity/goblock/arch"
)

// model computes the model's output.
func (p *Pass) model() *Array {
	m := p.Model
	if m.Embedding != nil {
		p.layout = &p.usual
		return p.head(p.blocks(&m.Body, p.embed(), nil, "src"))
	}

	setting := "batch_first=" + strconv.FormatBool(m.BatchFirst)
	p.layout = p.steps(Site{Kind: AtLayout, Stage: "self_attn", Name: setting})
	var memory *Array
	switch {
	case m.Encoder != nil:
		memory = p.blocks(m.Encoder, p.sequence("src"), nil, "src")
	case m.Body.Blocks[0].Decodes():
		memory = p.enter(p.steps(Site{Kind: AtLayout, Stage: "multihead_attn", Name: "memory with " + setting}), p.input("memory"))
	default:
		return p.leave(p.blocks(&m.Body, p.sequence("src"), nil, "src"))
	}
	return p.leave(p.blocks(&m.Body, p.sequence("tgt"), memory, "tgt"))
}

func (p *Pass) sequence(name string) *Array {
	p.read(name)
	return p.enter(p.layout, p.input(name))
}

// memoryLeaf returns the input whose gradient comes through cross-attention.
func (p *Pass) memoryLeaf() string {
	if p.Model.Encoder != nil {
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

// within runs the submodule at a path, and records its output as a stage unless the path is empty.
func (p *Pass) within(path string, run func() *Array) *Array {
	if path == "" {
		return run()
	}
	outer := p.scope
	p.scope = path + "."
	y := run()
	p.scope = ""
	p.sequenceStage(path, y)
	p.scope = outer
	return y
}

// blocks runs a stack's blocks, and then any final norm.
func (p *Pass) blocks(stack *arch.Stack, x, memory *Array, own string) *Array {
	p.stack = stack
	return p.within(stack.Path, func() *Array {
		for i := range stack.Blocks {
			x = p.within(stack.Blocks[i].Path, func() *Array { return p.layer(&stack.Blocks[i], x, memory, own) })
		}
		return p.steps(Site{Kind: AtFinalNorm, Stage: "norm", Name: "norm", Traits: traitIf(stack.Norm != nil, Present)}).Finish(p, x)
	})
}

// tokenWeight returns the matrix of the table of tokens or of the head, which may be one and the same.
func (p *Pass) tokenWeight(user string, traits Trait) *Array {
	if p.Model.Head == nil || !p.Model.Head.Tied {
		return p.weight(user + ".weight")
	}
	return p.steps(Site{Kind: AtTiedWeight, Stage: user, Name: user, Traits: traits}).Read(p, p.weight(p.Model.Embedding.Tokens.Path+".weight"))
}

func (p *Pass) head(x *Array) *Array {
	h := p.Model.Head
	if h == nil {
		return x
	}
	return p.Linear(x, p.matrix(Site{Stage: h.Path, Name: h.Path + ".weight", Role: arch.Logits}, p.tokenWeight(h.Path, Head)), nil)
}

func (p *Pass) embed() *Array {
	e, ids := p.Model.Embedding, p.input("input_ids")
	p.require(len(ids.Shape) == 2 && len(ids.Data) > 0, "input_ids has two axes, none of them empty", ids.Shape, nil)
	x := p.Scale(p.lookUp(p.tokenWeight(e.Tokens.Path, 0), ids), e.Scale)
	if e.Types != nil {
		x = p.Add(x, p.lookUp(p.weight(e.Types.Path+".weight"), cmp.Or(p.c.Inputs["token_type_ids"], p.Zeros(ids.Shape...))))
	}
	if e.Sinusoidal || e.Positions != nil {
		if positions := p.positions("embed_positions", "embed_positions", ids.width()); e.Sinusoidal {
			x = p.Add(x, p.sinusoids(positions))
		} else {
			x = p.Add(x, p.Take(p.weight(e.Positions.Path+".weight"), 0, positions))
		}
	}
	if e.Norm != nil {
		x = p.norm(e.Norm.Path, e.Norm, x)
	}
	return p.stage(e.Path, x)
}

func (p *Pass) lookUp(table, ids *Array) *Array {
	rows := make([]int, len(ids.Data))
	for i, id := range ids.Data {
		rows[i] = int(id)
	}
	return p.Reshape(p.Take(table, 0, rows), ids.Shape[0], ids.width(), table.width())
}

func (p *Pass) sinusoids(positions []int) *Array {
	width := p.Model.Width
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
