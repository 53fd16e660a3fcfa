package lab

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Shapes lists the inputs and stages of a forward pass, in the order computed. One layer stands for a stack's.
type Shapes struct {
	Config suite.Config `json:"config"`
	Stages []Stage      `json:"stages"`
}

// Stage is one tensor, with what each of its axes counts.
type Stage struct {
	Name  string       `json:"name"`
	Shape tensor.Shape `json:"shape"`
	Axes  []string     `json:"axes"`
}

// The shapes come from tracing a tiny stand-in whose sizes all differ. So a size tells which axis it is,
// and the model asked about can be of any size.
const (
	kvHeads, batch, heads, seq, headWidth, memorySeq, width, hidden, vocab, experts = 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
)

// NewShapes traces the configuration that --set describes.
func NewShapes(set string) (*Shapes, error) {
	settings, err := suite.ParseSettings(set, "memory_seq")
	if err != nil {
		return nil, err
	}
	c, length := settings.Apply(suite.Default()), settings.Seq(10)
	memoryLength, err := settings.Int("memory_seq", length)
	if err != nil {
		return nil, err
	}
	if c.IsModel() && !settings.Has("context") {
		c.Context = length
	}
	if err := check(c, length, memoryLength); err != nil {
		return nil, fmt.Errorf("--set: %w", err)
	}

	type axis struct {
		name string
		size int
	}
	axes := map[int]axis{
		batch: {"batch", settings.Batch(2)}, seq: {"seq", length}, memorySeq: {"memory_seq", memoryLength},
		width: {"d_model", c.DModel}, hidden: {"dim_feedforward", c.DimFeedforward},
		heads: {"nhead", c.NHead}, kvHeads: {"num_kv_heads", c.KVHeads()}, headWidth: {"head_dim", c.HeadWidth()},
		vocab: {"vocab_size", c.VocabSize}, experts: {"num_experts", c.NumExperts},
	}
	stages, err := traceStandIn(c.Short())
	for i := range stages {
		for j, size := range stages[i].Shape {
			stages[i].Shape[j], stages[i].Axes = axes[size].size, append(stages[i].Axes, axes[size].name)
		}
	}
	return &Shapes{c, stages}, err
}

func check(c suite.Config, length, memoryLength int) error {
	switch {
	case memoryLength < 1:
		return errors.New("memory_seq must be at least 1")
	case c.IsModel() && length > c.Context:
		return fmt.Errorf("seq %d does not fit the context of %d", length, c.Context)
	}
	return c.Validate()
}

func traceStandIn(c goblock.Config) ([]Stage, error) {
	grouped := c.KVHeads != 0 && c.KVHeads != c.Heads
	c.DModel, c.FeedForward, c.Heads, c.KVHeads, c.HeadDim = width, hidden, heads, heads, headWidth
	c.Layers, c.DecoderLayers, c.TokenTypes = min(c.Layers, 1), 0, min(c.TokenTypes, 1)
	if grouped {
		c.KVHeads = kvHeads
	}
	if c.Experts > 0 {
		c.Experts, c.ExpertsPerToken = experts, 1
	}

	var in goblock.Input[float32]
	var stages []Stage
	sequence := func(name string, length int) tensor.Tensor[float32] {
		shape := tensor.Shape{length, batch, width}
		if c.BatchFirst {
			shape = tensor.Shape{batch, length, width}
		}
		stages = append(stages, Stage{Name: name, Shape: slices.Clone(shape)})
		return tensor.New[float32](shape...)
	}
	switch c.Kind {
	case goblock.GPT, goblock.BERT:
		c.Vocab, c.Context, in.Tokens = vocab, seq, tensor.New[int64](batch, seq)
		stages = append(stages, Stage{Name: "input_ids", Shape: tensor.Shape{batch, seq}})
	case goblock.Transformer:
		in.Src, in.Tgt = sequence("src", memorySeq), sequence("tgt", seq)
	case goblock.DecoderLayer, goblock.Decoder:
		in.Tgt, in.Memory = sequence("tgt", seq), sequence("memory", memorySeq)
	default:
		in.Src = sequence("src", seq)
	}
	model, err := goblock.New[float32](c, 0)
	if err != nil {
		return nil, err
	}
	traced, err := model.Trace(in, nil)
	for _, stage := range traced {
		stages = append(stages, Stage{Name: stage.Name, Shape: slices.Clone(stage.Shape)})
	}
	return stages, err
}

// Print writes a row for each stage.
func (s *Shapes) Print(w io.Writer) {
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "stage\tshape\taxes")
	for _, stage := range s.Stages {
		fmt.Fprintf(columns, "%s\t%v\t%s\n", stage.Name, stage.Shape, strings.Join(stage.Axes, ", "))
	}
	if max(s.Config.NumLayers, s.Config.NumDecoderLayers) > 1 {
		fmt.Fprintln(columns, "\nThe other layers have the shapes of layers.0.")
	}
	columns.Flush()
}
