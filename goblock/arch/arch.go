// Package arch says what a Transformer is, as a value. It does no arithmetic, and serialises as JSON.
//
// A [Model] is a tree of coarse nodes. Every layer has its own, so layers may differ. [Config] is the short way to
// say a model whose layers follow one pattern, and [Model.Params] lists the weights with their roles.
package arch

// Node is what every part of a model has.
type Node struct {
	// Path is PyTorch's dotted path. It names the part's weights, its stage and its dropout site. Inside a Block,
	// paths start from the block.
	Path   string `json:"path"`
	Origin Origin `json:"origin,omitzero"`
}

// Origin is where a part was found: a line of a source file, or a node of a graph.
type Origin struct {
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitempty"`
	Text string `json:"text,omitempty"` // of the line
	Node string `json:"node,omitempty"`
}

// Model is a layer, a stack or a whole model.
type Model struct {
	Width      int     `json:"width"`
	BatchFirst bool    `json:"batch_first"`
	Dropout    float64 `json:"dropout,omitempty"`

	// Embedding is nil for a model that takes sequences of vectors. An encoder shares it.
	Embedding *Embedding `json:"embedding,omitempty"`
	// Encoder, if not nil, makes the memory that Body attends to.
	Encoder *Stack `json:"encoder,omitempty"`
	Body    Stack  `json:"body"`
	Head    *Head  `json:"head,omitempty"`
}

// Embedding turns token ids into vectors: the sum of its tables, and then its norm.
type Embedding struct {
	Node
	Tokens Table `json:"tokens"`
	// Scale multiplies the tokens' rows.
	Scale float64 `json:"scale"`
	// Pad, if not nil, is the token whose row gets no gradient from being looked up.
	Pad *int `json:"pad,omitempty"`
	// Context is the longest sequence, or 0 for any.
	Context   int    `json:"context,omitempty"`
	Positions *Table `json:"positions,omitempty"`
	// Offset is the row of Positions that the first token takes. With SkipPadding, the token whose id is one less
	// takes that row, and is not counted.
	Offset      int    `json:"offset,omitempty"`
	SkipPadding bool   `json:"skip_padding,omitempty"`
	Sinusoidal  bool   `json:"sinusoidal,omitempty"`
	Types       *Table `json:"types,omitempty"`
	Norm        *Norm  `json:"norm,omitempty"`
}

// Table is nn.Embedding.
type Table struct {
	Node
	Rows int `json:"rows"`
}

// Head turns the last hidden state into logits. A tied head's matrix is the table of tokens.
type Head struct {
	Linear
	Tied bool `json:"tied,omitempty"`
	// Scale, if not 0, multiplies the hidden state. Cap, if not 0, turns a logit into cap·tanh(logit/cap).
	Scale float64 `json:"scale,omitempty"`
	Cap   float64 `json:"cap,omitempty"`
}

// Stack is blocks in sequence, and then any norm. A layer by itself is a stack of one block, whose path is empty.
type Stack struct {
	Node
	// Causal is set when self-attention hides the future with no mask given.
	Causal bool    `json:"causal,omitempty"`
	Blocks []Block `json:"blocks"`
	Norm   *Norm   `json:"norm,omitempty"`
}

// Block is one layer. Its path starts from the model.
type Block struct {
	Node
	Steps []Step `json:"steps"`
}

// Step adds its branches to the residual stream, and then applies any norm. Two branches make a parallel block.
type Step struct {
	Node
	Branches []Branch `json:"branches"`
	Norm     *Norm    `json:"norm,omitempty"`
	// NoSkip leaves the stream itself out of the sum, as for an attention module alone.
	NoSkip bool `json:"no_skip,omitempty"`
}

// Branch is dropout(scale · after(body(before(x)))). Its body is one of Attention, MLP and Mixture, and the
// rest may be nil. Norms with one path are one norm.
type Branch struct {
	Before    *Norm      `json:"before,omitempty"`
	Attention *Attention `json:"attention,omitempty"`
	MLP       *MLP       `json:"mlp,omitempty"`
	Mixture   *Mixture   `json:"mixture,omitempty"`
	After     *Norm      `json:"after,omitempty"`
	Scale     *Scale     `json:"scale,omitempty"`
	Dropout   Node       `json:"dropout"` // with no path, there is none
}

// Norm is LayerNorm or RMSNorm, over runs of Width features.
type Norm struct {
	Node
	Width int     `json:"width"`
	RMS   bool    `json:"rms,omitempty"`
	Eps   float64 `json:"eps"`
	// Gain is empty where it multiplies by its weight, or else OffsetGain or NoGain.
	Gain string `json:"gain,omitempty"`
	Bias bool   `json:"bias,omitempty"`
}

// The other gains of a norm.
const (
	OffsetGain = "offset" // 1 + weight
	NoGain     = "none"
)

// Linear is nn.Linear.
type Linear struct {
	Node
	In   int  `json:"in"`
	Out  int  `json:"out"`
	Bias bool `json:"bias,omitempty"`
}

// Scale is a learned factor for each feature, or with a Size of 1 for all.
type Scale struct {
	Node
	Size int `json:"size"`
}

// Attention is multi-head attention. Its queries, keys and values come from one matrix, in_proj_weight.
type Attention struct {
	Node
	// Cross is set when the keys and values come from memory.
	Cross     bool `json:"cross,omitempty"`
	Heads     int  `json:"heads"`
	KVHeads   int  `json:"kv_heads"`
	HeadWidth int  `json:"head_width"`
	// Bias is that of the queries, keys and values.
	Bias bool `json:"bias,omitempty"`

	// The rest are in the order in which they act. Pointers may be nil, and a Cap or a Window may be 0, for none.
	QNorm  *Norm   `json:"q_norm,omitempty"`
	KNorm  *Norm   `json:"k_norm,omitempty"`
	Rotary *Rotary `json:"rotary,omitempty"`
	// Scale multiplies the scores, and 0 means 1/√HeadWidth. Cap turns a score into cap·tanh(score/cap).
	Scale float64 `json:"scale,omitempty"`
	Cap   float64 `json:"cap,omitempty"`
	// ALiBi lowers each score by its head's slope times the distance between query and key.
	ALiBi    bool      `json:"alibi,omitempty"`
	Relative *Relative `json:"relative,omitempty"`
	// Window hides the keys that are this many positions from the query, or more.
	Window int    `json:"window,omitempty"`
	Out    Linear `json:"out"`
}

// Rows returns how many rows of in_proj_weight make the queries, the keys and the values.
func (a *Attention) Rows() [3]int {
	return [3]int{a.Heads * a.HeadWidth, a.KVHeads * a.HeadWidth, a.KVHeads * a.HeadWidth}
}

// Rotary is rotary position embedding, RoPE.
type Rotary struct {
	Origin  Origin  `json:"origin,omitzero"`
	Pairing RoPE    `json:"pairing"`
	Base    float64 `json:"base"`
	// Width is how many features of each head it turns, from the first.
	Width   int     `json:"width"`
	Scaling Scaling `json:"scaling,omitzero"`
}

// Scaling divides RoPE's frequencies by Factor: all of them if Kind is "linear". For "llama3" and "yarn" it is those
// that turn fewer than Low times in Context positions, and not those that turn more than High times, with a blend
// between. The zero Scaling changes nothing.
type Scaling struct {
	Kind    string  `json:"kind"`
	Factor  float64 `json:"factor"`
	Context int     `json:"context,omitempty"`
	Low     float64 `json:"low,omitempty"`
	High    float64 `json:"high,omitempty"`
	// Magnitude, if not 0, multiplies the features that are turned.
	Magnitude float64 `json:"magnitude,omitempty"`
}

// Relative is T5's bias: a learned score for each head and each bucket of distances, out to Distance. Layers share
// it, so its path starts from the model.
type Relative struct {
	Node
	Buckets  int `json:"buckets"`
	Distance int `json:"distance"`
	// Causal spends every bucket on the past. Otherwise the past and the future get half each.
	Causal bool `json:"causal,omitempty"`
}

// MLP is down(activation(up(x))) or, with a gate, down(activation(gate(x)) · up(x)). Its path is the activation's.
type MLP struct {
	Node
	Gate       *Linear  `json:"gate,omitempty"`
	Up         Linear   `json:"up"`
	Down       Linear   `json:"down"`
	Activation Function `json:"activation"`
	Dropout    Node     `json:"dropout"`
}

// Function is a function of each element, by name; see [Functions].
type Function string

// Mixture sends each token to the PerToken experts that its router ranks highest. Router.Out counts the experts,
// which are alike, and whose paths start from the mixture's and their number.
type Mixture struct {
	Node
	Router   Linear `json:"router"`
	Expert   MLP    `json:"expert"`
	PerToken int    `json:"per_token"`
	// Plain is set where the chosen experts keep their shares of the softmax over all, which add up to less than 1.
	Plain bool `json:"plain,omitempty"`
}
