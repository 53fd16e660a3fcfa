// Package count works out the parameters, multiply-accumulates (MACs) and memory of a model.
// Every figure is read off the description that goblock builds from, so no formula can drift from the model.
package count

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/table"
)

// Load is the input that a model is counted for. A decoder's memory is as long as its input.
type Load struct {
	Batch      int `json:"batch"`
	Seq        int `json:"seq"`
	ValueBytes int `json:"value_bytes"`
}

// Counts are all the figures of one model under one load.
type Counts struct {
	Load
	Parameters int64 `json:"parameters"`
	// ActiveParameters are those that one token meets: fewer than all in a mixture of experts.
	ActiveParameters int64  `json:"active_parameters"`
	ParameterParts   []Part `json:"parameters_by_part"`
	// SavedByTying is how many more parameters an untied head would have.
	SavedByTying int64 `json:"saved_by_tying"`

	MACsPerToken int64  `json:"macs_per_token"`
	MACParts     []Part `json:"macs_by_part"`

	Memory Memory   `json:"memory_bytes"`
	Notes  []string `json:"notes,omitempty"`
}

// Part is one line of a total.
type Part struct {
	Name  string  `json:"name"`
	Count int64   `json:"count"`
	Share float64 `json:"share"`
}

// Memory is in bytes, for the whole batch.
type Memory struct {
	Weights float64 `json:"weights"`
	// Activations are all stages but the attention weights, as a backward pass may keep them.
	Activations float64 `json:"activations"`
	// AttentionWeights are the softmax outputs of all layers. Tiled attention never stores them.
	AttentionWeights float64 `json:"attention_weights"`
	KVCache          float64 `json:"kv_cache"`
	Gradients        float64 `json:"gradients"`
	// Adam is its two moments.
	Adam float64 `json:"adam"`
}

// The names of parts. Any other has the name of its role.
const (
	Attention      = "attention"
	CrossAttention = "cross-attention"
	Scores         = "scores and mixing" // q·kᵀ and weights·v, which have MACs and no parameters
	MLP            = "MLP"
	Norms          = "norms"
	Head           = string(arch.Logits)
	Other          = "others in the file" // such as BERT's pooler
)

var partOrder = []arch.Role{
	arch.TokenTable, arch.PositionTable, arch.TypeTable, arch.RelativeBias,
	Attention, CrossAttention, Scores, arch.Router, MLP, Norms, arch.BranchFactor, arch.Logits,
}

const (
	// maxNetworks bounds the feed-forward networks, and with them the tensors to be listed.
	maxNetworks = 1 << 16
	// maxExact is the largest count that a float64, and so a JSON reader, holds exactly.
	maxExact = 1 << 53
)

// Of counts a model. Attention is counted in full, as if no mask hid any key.
func Of(c arch.Config, load Load) (*Counts, error) {
	if float64(max(c.Layers, c.DecoderLayers))*float64(c.Experts) > maxNetworks {
		return nil, fmt.Errorf("the limit is %d experts in all layers together", maxNetworks)
	}
	if _, err := c.Resolve(); err != nil {
		return nil, err
	}
	m, t := c.Model(), tally{parameters: sums{}, macs: sums{}}
	for _, p := range m.Params() {
		t.addWeight(p, m)
	}
	for _, s := range m.Stacks() {
		for i := range s.Blocks {
			t.addBlock(&s.Blocks[i], float64(m.Width), float64(load.Seq), s == &m.Body && c.Kind != arch.BERT)
		}
	}
	if max(t.parameters.total(), t.macs.total()) > maxExact {
		return nil, errors.New("the counts would pass 2^53, which is the limit")
	}

	weightBytes := t.parameters.total() * float64(load.ValueBytes)
	tokenBytes := float64(load.Batch) * float64(load.Seq) * float64(load.ValueBytes)
	return &Counts{
		Load:       load,
		Parameters: int64(t.parameters.total()), ActiveParameters: int64(t.active), SavedByTying: int64(t.tied),
		ParameterParts: t.parameters.parts(),
		MACsPerToken:   int64(t.macs.total()), MACParts: t.macs.parts(),
		Memory: Memory{
			Weights: weightBytes, Gradients: weightBytes, Adam: 2 * weightBytes,
			Activations: t.activations * tokenBytes, AttentionWeights: t.attentionWeights * tokenBytes, KVCache: t.cached * tokenBytes,
		},
	}, nil
}

// addOther counts parameters that a checkpoint holds beside the model, and whose use is unknown.
func (c *Counts) addOther(count int64) {
	if count == 0 {
		return
	}
	c.Parameters, c.ActiveParameters = c.Parameters+count, c.ActiveParameters+count
	c.ParameterParts = append(c.ParameterParts, Part{Name: Other, Count: count})
	for i, part := range c.ParameterParts {
		c.ParameterParts[i].Share = float64(part.Count) / float64(c.Parameters)
	}
	c.Memory.Weights = float64(c.Parameters) * float64(c.ValueBytes)
	c.Memory.Gradients, c.Memory.Adam = c.Memory.Weights, 2*c.Memory.Weights
}

// MACs returns the MACs per token of one part, or 0 if the model has no such part.
func (c *Counts) MACs(part string) int64 {
	if i := slices.IndexFunc(c.MACParts, func(p Part) bool { return p.Name == part }); i >= 0 {
		return c.MACParts[i].Count
	}
	return 0
}

// sums are counts by part. They are floats so that a count past the limit cannot wrap round.
type sums map[string]float64

func (s sums) total() (total float64) {
	for _, count := range s {
		total += count
	}
	return total
}

func (s sums) parts() (parts []Part) {
	for name, count := range s {
		parts = append(parts, Part{name, int64(count), count / s.total()})
	}
	slices.SortFunc(parts, func(a, b Part) int {
		return cmp.Compare(slices.Index(partOrder, arch.Role(a.Name)), slices.Index(partOrder, arch.Role(b.Name)))
	})
	return parts
}

// ValueBytes returns the size of one value of a dtype, such as "float32".
func ValueBytes(dtype string) int { return tensorfile.DType(dtype).Bits() / 8 }

// tally adds up a model.
type tally struct {
	parameters, macs sums
	active, tied     float64
	// These count values for each token.
	activations, attentionWeights, cached float64
}

func partOf(p arch.Param) string {
	switch {
	case p.Role == arch.Normaliser || p.Role == arch.HeadNorm:
		return Norms
	case p.Role == arch.RelativeBias:
	case p.Part == arch.SelfAttention:
		return Attention
	case p.Part == arch.CrossAttention:
		return CrossAttention
	case p.Part == arch.FeedForward && p.Role != arch.Router:
		return MLP
	}
	return string(p.Role)
}

func (t *tally) addWeight(p arch.Param, m *arch.Model) {
	part, rows, size := partOf(p), float64(p.Shape[0]), 1.0
	for _, length := range p.Shape {
		size *= float64(length)
	}
	t.parameters[part] += size
	if p.Expert > 0 && p.Expert > p.Branch.Mixture.PerToken { // all experts are alike, so the first few stand for those chosen
		return
	}
	t.active += size

	switch p.Role {
	case arch.TokenTable:
		if t.activations += float64(m.Width * len(m.Stacks())); m.Head != nil && m.Head.Tied {
			t.tied, t.macs[Head], t.activations = size, size, t.activations+rows
		}
	case arch.Normaliser:
		if !p.Bias {
			t.activations += rows
		}
	case arch.InProjection, arch.OutProjection, arch.Gate, arch.Up, arch.Down, arch.Router, arch.Logits:
		if !p.Bias {
			t.macs[part] += size
			t.activations += rows
		}
	}
}

// addBlock counts what has no weights of its own.
func (t *tally) addBlock(b *arch.Block, width, seq float64, caches bool) {
	t.activations += width * float64(len(b.Steps)) // the residual sums
	for _, branch := range b.Branches() {
		switch a, mixture := branch.Attention, branch.Mixture; {
		case a != nil:
			t.macs[Scores] += 2 * seq * float64(a.Out.In)
			t.attentionWeights += seq * float64(a.Heads)
			t.activations += float64(a.Out.In) // the context
			if caches {
				t.cached += 2 * float64(a.Rows()[1])
			}
		case mixture != nil:
			t.activations += float64(mixture.PerToken)*float64(mixture.Expert.Down.In) + width // and their mixed answer
		default:
			t.activations += float64(branch.MLP.Down.In)
		}
	}
}

// Print writes the parameters, the MACs and the memory, one below the other.
func (c *Counts) Print(w io.Writer) {
	rows := section("Parameters", c.Parameters, c.ParameterParts)
	if c.ActiveParameters != c.Parameters {
		rows = append(rows, []string{"  one token meets", humanize.Comma(c.ActiveParameters), share(float64(c.ActiveParameters) / float64(c.Parameters))})
	}
	if c.SavedByTying > 0 {
		rows = append(rows, []string{"  (tying the head saves)", humanize.Comma(c.SavedByTying), ""})
	}
	blank := []string{"", "", ""}
	rows = append(append(rows, blank), section("MACs per token, seq "+humanize.Comma(int64(c.Seq)), c.MACsPerToken, c.MACParts)...)
	rows = append(rows, blank, []string{fmt.Sprintf("Memory, batch %d, float%d", c.Batch, 8*c.ValueBytes), "", ""},
		memory("weights", c.Memory.Weights),
		memory("activations", c.Memory.Activations),
		memory("attention weights", c.Memory.AttentionWeights),
		memory("KV cache", c.Memory.KVCache),
		memory("gradients", c.Memory.Gradients),
		memory("Adam's moments", c.Memory.Adam))
	fmt.Fprint(w, table.Text(rows))
	for _, note := range c.Notes {
		fmt.Fprintf(w, "\n%s\n", note)
	}
}

func section(title string, total int64, parts []Part) [][]string {
	rows := [][]string{{title, humanize.Comma(total), ""}}
	for _, part := range parts {
		rows = append(rows, []string{"  " + part.Name, humanize.Comma(part.Count), share(part.Share)})
	}
	return rows
}

func share(fraction float64) string { return fmt.Sprintf("%.1f%%", 100*fraction) }

func memory(name string, bytes float64) []string {
	size := "unknown"
	if !math.IsNaN(bytes) {
		value, prefix := humanize.ComputeSI(bytes)
		size = fmt.Sprintf("%.1f %sB", value, prefix)
	}
	return []string{"  " + name, size, ""}
}
