package spec

import (
	"cmp"
	"math"
	"strconv"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/goblock/arch"
)

// model computes the model's output.
func (p *Pass) model() *Array {
	m := p.Model
	if m.Embedding != nil {
		p.layout = &p.usual
		if m.Encoder == nil {
			return p.head(p.blocks(&m.Body, p.embed("input_ids", ""), nil, "src"))
		}
		memory := p.blocks(m.Encoder, p.embed("input_ids", "encoder."), nil, "src")
		return p.head(p.blocks(&m.Body, p.embed("decoder_input_ids", "decoder."), memory, "tgt"))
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
		return "src" // which a model of tokens lacks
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
	p.usual.Factor, p.usual.Cap = func(int) float64 { return cmp.Or(h.Scale, 1) }, h.Cap
	s := p.steps(Site{Kind: AtHead, Stage: h.Path, Name: h.Path, Traits: traitIf(h.Cap > 0, Capped) | traitIf(h.Scale != 0, Scaled)})
	weight := p.matrix(Site{Stage: h.Path, Name: h.Path + ".weight", Role: arch.Logits}, p.tokenWeight(h.Path, Head))
	bias := p.bias(Site{Stage: h.Path, Name: h.Path + ".bias", Role: arch.Logits}, p.optional(h.Path+".bias"))
	return p.capped(p.Linear(p.Scale(x, s.Factor(x.width())), weight, bias), s, 0)
}

// embed looks up the ids of that name. Its stage begins with prefix.
func (p *Pass) embed(name, prefix string) *Array {
	e, ids := p.Model.Embedding, p.input(name)
	p.require(len(ids.Shape) == 2 && len(ids.Data) > 0, name+" has two axes, none of them empty", ids.Shape, nil)
	if p.stack = &p.Model.Body; prefix == "encoder." {
		p.stack = p.Model.Encoder
	}
	p.usual.Factor, p.usual.FirstPosition, p.usual.SkipPadding = func(int) float64 { return e.Scale }, e.Offset, e.SkipPadding
	s := p.steps(Site{
		Kind: AtEmbedding, Stage: e.Path, Name: e.Path,
		Traits: traitIf(e.Scale != 1, Scaled) | traitIf(e.Offset > 0, Offset),
	})
	x := p.lookUp(p.tokenWeight(e.Tokens.Path, 0), ids)
	if !s.FactorLast {
		x = p.Scale(x, s.Factor(x.width()))
	}
	if e.Types != nil {
		x = p.Add(x, p.lookUp(p.weight(e.Types.Path+".weight"), cmp.Or(p.c.Inputs["token_type_ids"], p.Zeros(ids.Shape...))))
	}
	if e.Sinusoidal {
		x = p.Add(x, p.sinusoids(p.positions("embed_positions", "embed_positions", ids.width()), s.FirstPosition))
	} else if e.Positions != nil {
		x = p.Add(x, p.learnedPositions(e, ids, s))
	}
	if s.FactorLast {
		x = p.Scale(x, s.Factor(x.width()))
	}
	if e.Norm != nil {
		x = p.norm(e.Norm.Path, e.Norm, x)
	}
	return p.stage(prefix+e.Path, x)
}

// learnedPositions looks up each token's position.
func (p *Pass) learnedPositions(e *arch.Embedding, ids *Array, s *Steps) *Array {
	positions, rows := p.positions(e.Positions.Path, e.Positions.Path, ids.width()), p.Zeros(ids.Shape...)
	table, padding := p.weight(e.Positions.Path+".weight"), float64(e.Offset-1)
	for example := range ids.Shape[0] {
		skipped := 0
		for t, position := range positions {
			at := example*len(positions) + t
			if rows.Data[at] = float64(s.FirstPosition + position - skipped); s.SkipPadding && ids.Data[at] == padding {
				rows.Data[at], skipped = padding, skipped+1
			}
		}
	}
	if !s.SkipPadding {
		return p.lookUp(table, rows)
	}
	// The row of the padding gets no gradient.
	isPadding, fixed := func(i int) bool { return rows.Data[i/table.width()] == padding }, p.lookUp(Detach(table), rows)
	return p.Add(p.Replace(p.lookUp(table, rows), 0, isPadding), p.Replace(fixed, 0, func(i int) bool { return !isPadding(i) }))
}

func (p *Pass) lookUp(table, ids *Array) *Array {
	rows := list.Map(ids.Data, func(id float64) int { return int(id) })
	return p.Reshape(p.Take(table, 0, rows), ids.Shape[0], ids.width(), table.width())
}

func (p *Pass) sinusoids(positions []int, first int) *Array {
	width := p.Model.Width
	table := p.Zeros(len(positions), width)
	for i := range table.Data {
		feature := i % width
		angle := p.angle(first+positions[i/width], math.Pow(10000, -float64(feature-feature%2)/float64(width)))
		if table.Data[i] = math.Sin(angle); feature%2 == 1 {
			table.Data[i] = math.Cos(angle)
		}
	}
	return table
}
