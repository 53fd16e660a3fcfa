package spec

import (
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Site is a place in the model at which steps can be replaced.
type Site struct {
	Kind Kind
	// Scope is the prefix of the layer or stack, such as "layers.0.".
	Scope string
	// Stage is the PyTorch submodule that the site belongs to, and Name tells it from the others there.
	Stage, Name string
	Traits      Trait
	// Role is that of the weight or bias read there.
	Role arch.Role
}

// Kind says which of the Steps a site uses.
type Kind uint8

// The kinds of site.
const (
	AtLayout Kind = iota
	AtLayer
	AtSublayer
	AtNorm
	AtWeight
	AtBias
	AtAttention
	AtProjection // the queries, keys or values of one attention
	AtMask       // one mask that was given
	AtOwnMask    // where an attention could add a mask of its own
	AtActivation
	AtRouter
	AtDropout
	AtCacheMask
	AtCachePosition
	AtFinalNorm
	AtTiedWeight
	AtEmbedding
	AtHead
)

// Trait is a set of facts about a site. Sites that differ in a trait are different sites, since programs
// branch on these.
type Trait uint32

// The traits.
const (
	Cross       Trait = 1 << iota // in cross-attention, or a layer that has one
	Padding                       // a key padding mask
	Float                         // a float mask
	Finite                        // a float mask with values other than 0 and minus infinity
	PerHead                       // a 3-D mask
	Causal                        // the causal mask, or a case that has it
	Combined                      // an attention mask and a padding mask are both given
	Oblong                        // a matrix that is not square
	Eval                          // dropout that is switched off
	Present                       // a final norm that the configuration asks for
	Rotary                        // RoPE applies
	Smooth                        // the activation is a GELU
	Head                          // the head's use of a tied weight
	Grouped                       // there are fewer key and value heads than query heads
	Slice                         // a matrix that is part of in_proj_weight
	Weights                       // dropout on the attention weights
	HeadsNormed                   // QK-norm applies, or is this norm
	Uncentred                     // an RMSNorm
	Capped                        // a soft cap applies
	Windowed                      // a sliding window applies
	ALiBi                         // ALiBi applies
	Relative                      // T5's relative bias applies
	Scaled                        // RoPE, the scores or the embeddings have a scale of their own
	Partial                       // RoPE turns only part of a head
	Unturned                      // the values of an attention with RoPE
	Offset                        // a gain of 1 + w, or positions that do not start at 0
	Plain                         // a router that does not renormalise
	Later                         // a branch that is not its layer's first
	Beside                        // a branch that shares its step with the one before
	Half                          // the case is in a half precision
	Float16                       // the case is in float16
)

func traitIf(holds bool, trait Trait) Trait {
	if holds {
		return trait
	}
	return 0
}

// Has reports whether the site has all of these traits.
func (s Site) Has(traits Trait) bool { return s.Traits&traits == traits }

// Transform is a step from one array to another.
type Transform func(p *Pass, x *Array) *Array

// Then returns the step that does t and then next.
func (t Transform) Then(next Transform) Transform {
	return func(p *Pass, x *Array) *Array { return next(p, t(p, x)) }
}

// Identity is the step that does nothing.
func Identity(_ *Pass, x *Array) *Array { return x }

// Steps is everything in the model that can be replaced, grouped by the kind of site that uses it.
// Inside a pass, sequences are (batch, length, features) and heads are (batch, heads, length, width).
type Steps struct {
	// AtLayout. Enter and Leave convert from and to a layout that is not batch first.
	BatchFirst   bool
	Enter, Leave Transform

	// AtNorm, AtWeight and AtAttention. HalfSums acts only in a pass that rounds.
	HalfSums bool

	// AtLayer. NormOrder is the norm that each sublayer uses, from 1.
	NormOrder [3]int

	// AtSublayer. Source picks what the branch reads, and Base what it is added to. Borrow, if not 0, is the number
	// of the norm to use in place of its own.
	Source, Base func(Streams) *Array
	Unnormed     bool // the branch reads past a norm that it shares
	Borrow       int
	NormFirst    bool
	Skip         func(x, normed *Array) *Array
	Join         func(p *Pass, skip, branch *Array, drop Transform) *Array

	// AtNorm.
	Centre       Transform
	Variance     func(p *Pass, x, centred *Array) *Array
	Degrees      int // subtracted from the count that the variance is divided by
	Eps          float64
	Spread       func(p *Pass, variance *Array, eps float64) *Array
	Gain, Offset bool
	Absent       bool
	GainPlus     float64 // is added to the weight

	// AtWeight, AtBias, AtTiedWeight, AtMask and, for the memory, AtAttention. A mask is read as a
	// (batch, heads, queries, keys) array to be added to the scores. A bias may be read as nil.
	Read Transform

	// AtAttention. Unpack takes part 0, 1 or 2 (queries, keys or values) out of in_proj's weight or bias.
	Sources                  func(x, memory *Array) [3]*Array
	UnpackWeight, UnpackBias func(p *Pass, fused *Array, part int) *Array
	Scale                    func(Dims) float64
	Softmax                  func(p *Pass, scores *Array, normalise Transform) *Array
	Normalise                Transform // along the last axis
	AllQueries               bool      // Softmax needs the scores of every query at once
	KeyHead                  func(head, heads, keyHeads int) int
	Merge                    Transform
	Cap                      float64                      // also AtHead
	Capping                  func(limit float64) Function // also AtHead
	CapAt                    int                          // -1 before the scale, 0 after it, or 1 after the masks
	Window                   int
	WindowIn                 func(Chunk) bool // nil, or the chunks that have the window
	WindowOnPast             bool             // the window does not limit the future
	Slope                    func(head int, d Dims) float64
	SignedDistance           bool                                  // ALiBi favours the keys far ahead
	Bucket                   func(r arch.Relative, offset int) int // nil leaves the bias out

	// AtProjection.
	Split     func(p *Pass, x *Array, heads int) *Array
	HeadNorm  *arch.Norm
	NormLast  bool // the norm comes after RoPE
	Turn      bool
	Rotary    arch.Rotary
	Table     arch.RoPE  // if not empty, the pairing that the sines and cosines are laid out for
	Sines     [2]float64 // the signs of the sine, for the first of a pair and the second
	Frequency func(r arch.Rotary, pair int) float64
	Angle     func(p *Pass, position int, frequency float64) float64
	Rotate    func(p *Pass, x *Array, s *Steps, positions []int) *Array

	// AtMask. Hide acts on the scores, and After on the weights.
	Hide, After func(p *Pass, x, mask *Array) *Array

	// AtOwnMask. Merged is nil, or reads the sum of the masks given. OwnMask is nil, or returns one more.
	Merged  Transform
	OwnMask func(p *Pass, d Dims) *Array

	// AtActivation. With SwiGLU, Activation is applied to the gate.
	Activation Function
	Gate       func(gate, hidden *Array) (activated, plain *Array)

	// AtRouter.
	Renormalise bool
	Shares      Transform // from the logits
	PerToken    int

	// AtEmbedding and AtHead. Factor multiplies the tokens' rows, or what the head is given.
	Factor        func(width int) float64
	FactorLast    bool // it multiplies the positions' rows too
	FirstPosition int
	SkipPadding   bool

	// AtDropout. keep is 1 or 0, and nil when dropout is off.
	Drop func(p *Pass, x, keep *Array) *Array

	// AtCacheMask and AtCachePosition. A token's index counts from the start of the whole sequence.
	LastVisible, Position func(index int, chunk Chunk) int

	// AtFinalNorm.
	Finish Transform
}

// Streams are the tensors that a branch could read.
type Streams struct {
	// Step is the input of its step, which is the right one, and Layer that of its layer.
	Step, Layer *Array
	// Sum is the residual stream as it stands, and Branch is the latest branch's result, or else Layer.
	Sum, Branch *Array
	// Unnormed is the latest sum as it was before any norm that follows it.
	Unnormed *Array
}

// Dims is the shape of an attention's scores, and the width of a head. A long attention is computed for a few
// queries at a time, so the scores in hand are those of Rows queries, from First on.
type Dims struct{ Batch, Heads, Queries, Keys, Width, First, Rows int }

// Shape returns the shape of the scores in hand.
func (d Dims) Shape() tensor.Shape { return tensor.Shape{d.Batch, d.Heads, d.Rows, d.Keys} }

// Chunk is the range of tokens that one call feeds through a cache.
type Chunk struct{ Start, End int }

// steps returns the steps in force at a site of the current layer.
func (p *Pass) steps(site Site) *Steps {
	site.Scope, site.Traits = p.scope, site.Traits|p.traits
	if p.options.Change == nil {
		return &p.usual
	}
	return p.options.Change(site, &p.usual)
}

var activations = map[arch.Function]Function{"relu": ReLU, "gelu": GELU, "gelu_tanh": TanhGELU, "silu": SiLU, "relu_squared": SquaredReLU}

// usualSteps returns what PyTorch does. What depends on a node is filled in as the pass comes to it.
func usualSteps(m *arch.Model) Steps {
	exchange := func(p *Pass, x *Array) *Array { return p.Permute(x, 1, 0, 2) }
	unpack := Unpack([3]int{0, 1, 2})
	index := func(index int, _ Chunk) int { return index }
	return Steps{
		BatchFirst: m.BatchFirst, Enter: exchange, Leave: exchange,
		NormOrder: [3]int{1, 2, 3},

		Source: func(s Streams) *Array { return s.Step },
		Base:   func(s Streams) *Array { return s.Sum },
		Skip:   func(x, _ *Array) *Array { return x },
		Join:   func(p *Pass, skip, branch *Array, drop Transform) *Array { return p.Add(skip, drop(p, branch)) },

		Variance: func(p *Pass, _, centred *Array) *Array { return p.MeanSquare(centred) },
		Spread:   func(p *Pass, variance *Array, eps float64) *Array { return p.Apply(Sqrt, p.Shift(variance, eps)) },
		Gain:     true, Offset: true,

		Read: Identity,

		Sources:      func(x, memory *Array) [3]*Array { return [3]*Array{x, memory, memory} },
		UnpackWeight: unpack, UnpackBias: unpack,
		Capping: softCap, Sines: [2]float64{-1, 1},
		Slope: Slope, Bucket: Bucket, Frequency: frequency, Angle: (*Pass).angle, Rotate: (*Pass).Rotate,
		Softmax:   func(p *Pass, scores *Array, normalise Transform) *Array { return normalise(p, scores) },
		Normalise: (*Pass).Softmax,
		KeyHead:   func(head, heads, keyHeads int) int { return head / (heads / keyHeads) },
		Merge: func(p *Pass, x *Array) *Array {
			return p.Reshape(p.Permute(x, 0, 2, 1, 3), x.Shape[0], x.Shape[2], x.Shape[1]*x.Shape[3])
		},

		Split: func(p *Pass, x *Array, heads int) *Array {
			return p.Permute(p.Reshape(x, x.Shape[0], x.Shape[1], heads, x.Shape[2]/heads), 0, 2, 1, 3)
		},

		Hide:  (*Pass).Add,
		After: func(_ *Pass, weights, _ *Array) *Array { return weights },

		Gate:        func(gate, hidden *Array) (*Array, *Array) { return gate, hidden },
		Shares:      (*Pass).Softmax,
		Drop:        drop,
		LastVisible: index, Position: index,
		Finish: func(p *Pass, x *Array) *Array { return p.normStage(p.stack.Norm, x) },
	}
}

func drop(p *Pass, x, keep *Array) *Array {
	switch {
	case keep == nil:
		return x
	case p.Model.Dropout == 1:
		return p.Scale(x, 0)
	}
	return p.Scale(p.Mul(x, keep), 1/(1-p.Model.Dropout))
}

// Unpack returns the step that takes in_proj for queries (0), keys (1) and values (2), stacked in this order.
func Unpack(order [3]int) func(p *Pass, fused *Array, part int) *Array {
	return func(p *Pass, fused *Array, part int) *Array {
		first, rows := 0, p.Attention.Rows()
		for i := 0; order[i] != part; i++ {
			first += rows[order[i]]
		}
		return p.Rows(fused, first, rows[part])
	}
}
