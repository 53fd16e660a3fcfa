package bench

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/count"
)

// Shape is the size of one benchmark.
type Shape struct {
	Batch          int `json:"batch"`
	Seq            int `json:"seq"`
	DModel         int `json:"d_model"`
	NHead          int `json:"nhead"`
	DimFeedforward int `json:"dim_feedforward"`
}

func (s Shape) String() string {
	return fmt.Sprintf("%d, %d, %d, %d, %d", s.Batch, s.Seq, s.DModel, s.NHead, s.DimFeedforward)
}

// Standard returns the eight shapes, from a toy to BERT's layer and a long sequence.
func Standard() []Shape {
	return []Shape{
		{1, 16, 64, 4, 256},
		{8, 12, 64, 4, 256},
		{2, 20, 512, 8, 2048},
		{1, 128, 384, 12, 1536},
		{1, 128, 768, 12, 3072},
		{8, 128, 768, 12, 3072},
		{8, 512, 256, 8, 1024},
		{1, 2048, 512, 8, 2048},
	}
}

// Awkward draws a shape near each standard one, whose batch, length, head width and feed-forward width are odd.
func Awkward(seed uint64) []Shape {
	random := rand.New(rand.NewPCG(seed, 0))
	near := func(size int) int { return int(float64(size) * (0.6 + 0.7*random.Float64())) }
	shapes := Standard()
	for i, s := range shapes {
		heads := near(s.NHead)
		shapes[i] = Shape{near(s.Batch) | 1, near(s.Seq) | 1, heads * (near(s.DModel/s.NHead) | 1), heads, near(s.DimFeedforward) | 1}
	}
	return shapes
}

// Job is one configuration at one size.
type Job struct {
	Config     suite.Config
	Batch, Seq int
	// Padded makes the examples from half to all of Seq long, and hides the rest by a key padding mask.
	Padded bool
}

var sizeKeys = []string{"batch", "seq", "d_model", "nhead", "dim_feedforward"}

// HasSizes reports whether the settings pick one shape.
func HasSizes(settings suite.Settings) bool { return slices.ContainsFunc(sizeKeys, settings.Has) }

const defaultVocab = 1000

// Plan applies the settings to a pre-norm GELU encoder layer at each of the shapes, or at the one that they pick.
func Plan(settings suite.Settings, shapes []Shape, padded bool) ([]Job, error) {
	if HasSizes(settings) {
		shapes = []Shape{{1, 128, 512, 8, 2048}}
	}
	var jobs []Job
	for _, s := range shapes {
		base := suite.Default()
		base.NormFirst, base.Activation = true, "gelu"
		base.DModel, base.NHead, base.DimFeedforward = s.DModel, s.NHead, s.DimFeedforward
		job := Job{Config: settings.Apply(base), Batch: settings.Batch(s.Batch), Seq: settings.Seq(s.Seq), Padded: padded}
		if c := &job.Config; c.IsModel() {
			if !settings.Has("vocab_size") {
				c.VocabSize = defaultVocab
			}
			if !settings.Has("context") {
				c.Context = job.Seq + c.Generate
			}
		}
		if err := job.validate(); err != nil {
			return nil, fmt.Errorf("--set: %w", err)
		}
		jobs = append(jobs, job)
	}
	return jobs, nil
}

// maxBytes refuses a mistyped size before it can exhaust the machine.
const maxBytes = 16e9

func (j Job) validate() error {
	c := j.Config
	if err := c.Validate(); err != nil {
		return err
	}
	switch {
	case len(c.Chunks) > 0 || c.Loss != "" || c.Optimizer != "":
		return errors.New("bench times a forward pass, gradients=true or generate=N, and takes no chunks, loss or optimizer")
	case c.IsModel() && c.Causal != (c.Layer == suite.GPT):
		return errors.New("layer gpt is always causal, and bert never")
	case c.IsModel() && j.Seq+c.Generate > c.Context:
		return fmt.Errorf("%d tokens do not fit the context of %d", j.Seq+c.Generate, c.Context)
	case c.Generate > 0 && j.Padded:
		return errors.New("generate takes no padded batch")
	}
	counts, err := j.counts(j.Seq + c.Generate)
	if err != nil {
		return err
	}
	live := counts.Memory.Activations
	if !c.Gradients { // one layer's at a time, and the logits
		live = live/float64(max(c.NumLayers, 1)) + float64(j.Batch)*float64(j.Seq)*float64(c.VocabSize*counts.ValueBytes)
	}
	if need := counts.Memory.Weights + live; need > maxBytes {
		return fmt.Errorf("the weights and activations would take %.3g GB, and the limit is %.3g GB", need/1e9, maxBytes/1e9)
	}
	return nil
}

func (j Job) shape() Shape {
	return Shape{j.Batch, j.Seq, j.Config.DModel, j.Config.NHead, j.Config.DimFeedforward}
}

// length returns the number of real tokens in an example. A padded batch averages three quarters of Seq.
func (j Job) length(example int) int {
	if !j.Padded {
		return j.Seq
	}
	return j.Seq - j.Seq*(2*example+1)/(4*j.Batch)
}

func (j Job) counts(seq int) (*count.Counts, error) {
	return count.Of(j.Config.Short(), count.Load{Batch: j.Batch, Seq: seq, ValueBytes: count.ValueBytes(j.Config.DType)})
}

// flops counts the multiplications and additions of one call's matrix products. It leaves out the scores
// that a mask hides, so that no engine is credited with work that it can skip.
func (j Job) flops() float64 {
	c, seq, steps := j.Config, float64(j.Seq), float64(j.Config.Generate)
	counts, _ := j.counts(1) // validated
	perKey, head := float64(counts.MACs(count.Scores)), float64(counts.MACs(count.Head))
	body := float64(counts.MACsPerToken) - perKey - head
	if steps > 0 {
		tokens := seq + steps - 1
		return 2 * float64(j.Batch) * (tokens*(body+perKey*(tokens+1)/2) + steps*head)
	}
	macs, causal := 0.0, j.causalShare()
	for example := range j.Batch {
		keys := float64(j.length(example))
		hidden := keys * (keys - 1) / 2 // pairs of a query and a later key
		macs += seq*(body+head) + perKey*(seq*keys-causal*hidden-j.beyondWindow(keys))
	}
	if c.Gradients {
		macs *= 3 // each product has two more going back
	}
	return 2 * macs
}

// beyondWindow counts the pairs that a window hides and a causal mask does not, as an average over the attentions.
func (j Job) beyondWindow(keys float64) float64 {
	var pairs, attentions float64
	for _, block := range j.Config.Model().Blocks() {
		for _, branch := range block.Branches() {
			if a := branch.Attention; a != nil {
				attentions++
				if far := keys - float64(a.Window); a.Window > 0 && far > 0 {
					pairs += far * (far + 1) * (1 - math.Ceil(j.causalShare())/2)
				}
			}
		}
	}
	return pairs / attentions
}

// causalShare is the share of the model's attentions that are causal.
func (j Job) causalShare() float64 {
	switch c := j.Config; {
	case !c.Causal:
		return 0
	case c.Layer == suite.Transformer:
		return float64(c.DecoderLayers()) / float64(c.NumLayers+2*c.DecoderLayers())
	case c.HasCrossAttention():
		return 0.5
	}
	return 1
}

// bytesRead is the least that decoding must read: at each step, the matrices that one token meets and the cache.
func (j Job) bytesRead() float64 {
	counts, _ := j.counts(1) // validated
	steps := float64(j.Config.Generate)
	matrices := float64(counts.MACsPerToken-counts.MACs(count.Scores)) * float64(counts.ValueBytes)
	return steps*matrices + (steps-1)*(float64(j.Seq)+steps/2)*counts.Memory.KVCache
}
