package arch

import (
	"iter"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Role says what a weight does.
type Role string

// The roles.
const (
	TokenTable    Role = "token embeddings"
	PositionTable Role = "position embeddings"
	TypeTable     Role = "type embeddings"
	Normaliser    Role = "norm"
	HeadNorm      Role = "norm of queries or keys"
	RelativeBias  Role = "relative bias"
	InProjection  Role = "queries, keys and values"
	OutProjection Role = "attention output"
	Gate          Role = "gate"
	Up            Role = "up"
	Down          Role = "down"
	Router        Role = "router"
	BranchFactor  Role = "branch factor"
	Logits        Role = "head"
)

// IsTable reports whether a weight's rows are looked up.
func (r Role) IsTable() bool {
	return r == TokenTable || r == PositionTable || r == TypeTable || r == RelativeBias
}

// Part says what a branch's body is.
type Part string

// The parts. Each is named after its first submodule in torch.nn.
const (
	SelfAttention  Part = "self_attn"
	CrossAttention Part = "multihead_attn"
	FeedForward    Part = "linear1"
)

// Part returns what the branch's body is.
func (b *Branch) Part() Part {
	switch {
	case b.Attention == nil:
		return FeedForward
	case b.Attention.Cross:
		return CrossAttention
	}
	return SelfAttention
}

// Param is one tensor of a state dict.
type Param struct {
	// Path starts from the model.
	Path  string
	Shape tensor.Shape
	Role  Role
	Bias  bool
	// Block is the layer that holds it, and Branch the branch, unless it lies outside those. Part is empty
	// unless it belongs to the branch's body.
	Block  *Block
	Branch *Branch
	Part   Part
	// Expert counts the experts of a mixture from 1, and is 0 outside one.
	Expert int
	Origin Origin
}

// Join returns the path of something inside a part.
func Join(paths ...string) string {
	return strings.Join(slices.DeleteFunc(paths, func(path string) bool { return path == "" }), ".")
}

// Scope returns the start of the paths inside the block: empty, or ending in a dot.
func (b *Block) Scope() string { return strings.TrimPrefix(b.Path+".", ".") }

// Branches yields the block's branches in the order computed, each with its step.
func (b *Block) Branches() iter.Seq2[*Step, *Branch] {
	return func(yield func(*Step, *Branch) bool) {
		for s := range b.Steps {
			for i := range b.Steps[s].Branches {
				if !yield(&b.Steps[s], &b.Steps[s].Branches[i]) {
					return
				}
			}
		}
	}
}

// Branch returns the block's first branch whose body is that part, or nil.
func (b *Block) Branch(part Part) *Branch {
	for _, branch := range b.Branches() {
		if branch.Part() == part {
			return branch
		}
	}
	return nil
}

// Decodes reports whether the block attends to a memory.
func (b *Block) Decodes() bool { return b.Branch(CrossAttention) != nil }

// Stacks returns the encoder, if there is one, and the body.
func (m *Model) Stacks() []*Stack {
	if m.Encoder != nil {
		return []*Stack{m.Encoder, &m.Body}
	}
	return []*Stack{&m.Body}
}

// Blocks returns every layer, in the order computed.
func (m *Model) Blocks() (blocks []*Block) {
	for _, s := range m.Stacks() {
		for i := range s.Blocks {
			blocks = append(blocks, &s.Blocks[i])
		}
	}
	return blocks
}

// Count returns the number of learned values.
func (m *Model) Count() (count int) {
	for _, p := range m.Params() {
		count += p.Shape.Len()
	}
	return count
}

// Params lists the weights. One that is tied stands once.
func (m *Model) Params() []Param {
	l := &listing{width: m.Width, seen: map[string]bool{}}
	if e := m.Embedding; e != nil {
		l.table(&e.Tokens, TokenTable)
		l.table(e.Positions, PositionTable)
		l.table(e.Types, TypeTable)
		l.norm(e.Norm, Normaliser)
	}
	for _, s := range m.Stacks() {
		for i := range s.Blocks {
			l.block(&s.Blocks[i])
		}
		l.at, l.scope = Param{}, s.Path
		l.norm(s.Norm, Normaliser)
	}
	switch l.scope = ""; {
	case m.Head == nil:
	case !m.Head.Tied:
		l.linear(&m.Head.Linear, Logits)
	case m.Head.Bias:
		l.params = append(l.params, Param{Path: m.Head.Path + ".bias", Shape: tensor.Shape{m.Head.Out}, Role: Logits, Bias: true, Origin: m.Head.Origin})
	}
	return l.params
}

// listing walks a model. at and scope say where it is.
type listing struct {
	params []Param
	seen   map[string]bool
	width  int
	at     Param
	scope  string
}

// add lists a weight and, if bias is set, its bias. stem is their path without those words.
func (l *listing) add(origin Origin, stem string, role Role, bias bool, shape ...int) {
	p := l.at
	p.Path, p.Shape, p.Role, p.Origin = Join(l.scope, stem+"weight"), shape, role, origin
	if l.seen[p.Path] {
		return
	}
	if l.seen[p.Path], l.params = true, append(l.params, p); bias {
		p.Path, p.Shape, p.Bias = Join(l.scope, stem+"bias"), shape[:1:1], true
		l.params = append(l.params, p)
	}
}

func (l *listing) table(t *Table, role Role) {
	if t != nil {
		l.add(t.Origin, t.Path+".", role, false, t.Rows, l.width)
	}
}

func (l *listing) norm(n *Norm, role Role) {
	if n != nil && n.Gain != NoGain {
		l.add(n.Origin, n.Path+".", role, n.Bias, n.Width)
	}
}

func (l *listing) linear(n *Linear, role Role) {
	if n != nil {
		l.add(n.Origin, n.Path+".", role, n.Bias, n.Out, n.In)
	}
}

// block lists the bodies and then what surrounds them, as torch.nn's state dicts do.
func (l *listing) block(b *Block) {
	for _, branch := range b.Branches() {
		l.at, l.scope = Param{Block: b, Branch: branch, Part: branch.Part()}, b.Path
		switch a, mixture := branch.Attention, branch.Mixture; {
		case a != nil:
			rows := a.Rows()
			l.add(a.Origin, a.Path+".in_proj_", InProjection, a.Bias, rows[0]+rows[1]+rows[2], l.width)
			l.linear(&a.Out, OutProjection)
			l.norm(a.QNorm, HeadNorm)
			l.norm(a.KNorm, HeadNorm)
			if l.scope = ""; a.Relative != nil {
				l.add(a.Relative.Origin, a.Relative.Path+".", RelativeBias, false, a.Relative.Buckets, a.Heads)
			}
		case mixture != nil:
			l.linear(&mixture.Router, Router)
			for expert := range mixture.Router.Out {
				l.at.Expert, l.scope = expert+1, Join(b.Path, mixture.Path, strconv.Itoa(expert))
				l.mlp(&mixture.Expert)
			}
		default:
			l.mlp(branch.MLP)
		}
	}
	for step, branch := range b.Branches() {
		l.at, l.scope = Param{Block: b, Branch: branch}, b.Path
		l.norm(branch.Before, Normaliser)
		l.norm(step.Norm, Normaliser)
		l.norm(branch.After, Normaliser)
		if s := branch.Scale; s != nil {
			l.add(s.Origin, s.Path+".", BranchFactor, false, s.Size)
		}
	}
}

func (l *listing) mlp(m *MLP) {
	l.linear(m.Gate, Gate)
	l.linear(&m.Up, Up)
	l.linear(&m.Down, Down)
}
