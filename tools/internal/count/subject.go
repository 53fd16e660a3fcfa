package count

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/inspect"
)

// defaultSeq is the length counted for a model that has no context to say otherwise.
const defaultSeq = 512

func loadOf(settings suite.Settings, c arch.Config) Load {
	return Load{
		Batch: settings.Batch(1), Seq: settings.Seq(cmp.Or(c.Context, defaultSeq)),
		ValueBytes: ValueBytes(cmp.Or(settings.Value("dtype"), suite.Float32)),
	}
}

// OfSettings counts the model that --set describes. What it leaves out is as in nn.TransformerEncoderLayer(512, 8).
// A vocabulary with no layer named means a GPT.
func OfSettings(settings suite.Settings) (counts *Counts, err error) {
	if settings.Has("vocab_size") {
		settings = settings.With("layer", suite.GPT)
	}
	c := settings.Apply(suite.Default())
	if counts, err = ofConfig(c, settings); err == nil && !settings.Has("dim_feedforward") && c.DimFeedforward != 4*c.DModel {
		counts.Notes = append(counts.Notes, fmt.Sprintf("dim_feedforward is PyTorch's default of %d, and not 4 × d_model.", c.DimFeedforward))
	}
	return counts, err
}

func ofConfig(c suite.Config, settings suite.Settings) (*Counts, error) {
	if c.IsModel() && c.Context == 0 && c.Positions != "" { // only learned positions need one
		c.Context = settings.Seq(defaultSeq)
	}
	if err := c.Validate(); err != nil {
		return nil, fmt.Errorf("--set: %w", err)
	}
	config := c.Short()
	return Of(config, loadOf(settings, config))
}

// OfCheckpoint counts a Hugging Face folder by its config.json, and any other file by its names and shapes.
// It reads no weight. A prefix picks the tensors under it.
func OfCheckpoint(path, prefix string, settings suite.Settings) (*Counts, error) {
	if _, err := os.Stat(filepath.Join(path, tensorfile.Snapshot(os.DirFS(path), "."), "config.json")); err == nil && prefix == "" {
		return ofPretrained(path, settings)
	}
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	counts, err := ofStateDict(inspect.Summarise(&tensorfile.File{Tensors: file.Tensors.Under(prefix)}), settings)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return counts, nil
}

func ofPretrained(dir string, settings suite.Settings) (*Counts, error) {
	for _, key := range settings.Keys() {
		if key != "batch" && key != "seq" && key != "dtype" {
			return nil, fmt.Errorf("--set: the folder's config.json describes the model, so only batch, seq and dtype can be given, not %s", key)
		}
	}
	checkpoint, err := pretrained.Read(dir)
	configOnly := errors.Is(err, tensorfile.ErrNoWeights)
	if configOnly {
		checkpoint, err = pretrained.Describe(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("%w (to count by names and shapes alone, name the weights file)", err)
	}
	defer checkpoint.Close()
	counts, err := Of(checkpoint.Config, loadOf(settings, checkpoint.Config))
	if err != nil {
		return nil, err
	}
	counts.addOther(inspect.Summarise(&tensorfile.File{Tensors: checkpoint.Unused}).Parameters)
	if configOnly {
		counts.Notes = append(counts.Notes, "The folder has no weights, so a pooler or a task head is not counted.")
	}
	return counts, nil
}

func ofStateDict(summary *inspect.Summary, given suite.Settings) (*Counts, error) {
	if len(summary.Architectures) == 0 {
		return nil, errors.New("its names are those of no Transformer that is known here: describe it with --set alone")
	}
	if found := summary.Architectures; len(found) > 1 {
		return nil, fmt.Errorf("it holds %d models, under %q and %q: choose one with --prefix", len(found), found[0].Prefix, found[1].Prefix)
	}
	found := summary.Architectures[0]
	settings := given
	for _, key := range found.Known.Keys() {
		told := found.Known.Value(key)
		if settings = settings.With(key, told); settings.Value(key) != told {
			return nil, fmt.Errorf("--set gives %s=%s, and the weights say %s", key, given.Value(key), told)
		}
	}
	base := suite.Default()
	if base.NHead = 1; found.Gated {
		settings = settings.With("activation", arch.SwiGLU) // every gate counts the same
	}
	c := settings.Apply(base)
	if c.HasHead() && c.Context == 0 && c.Positions == "" {
		c.Positions = "none" // there is no table of them
	}
	counts, err := ofConfig(c, settings)
	if err != nil {
		return nil, err
	}
	if counts.MACs(Attention)+counts.MACs(CrossAttention) != found.AttentionValues {
		return nil, errors.New("its attention has shapes that the weights alone do not explain: give nhead, num_kv_heads and head_dim with --set")
	}
	if counts.Parameters > summary.Parameters {
		return nil, fmt.Errorf("it lacks some weights of the model that it looks like (%s): describe it with --set alone", found.Name)
	}
	counts.addOther(summary.Parameters - counts.Parameters)
	if !settings.Has("nhead") {
		counts.Memory.AttentionWeights = math.NaN()
		counts.Notes = append(counts.Notes, "Weights do not tell the number of heads: --set nhead=N gives the attention weights.")
	}
	if c.NumExperts > 0 && !given.Has("experts_per_token") {
		counts.Notes = append(counts.Notes, fmt.Sprintf("Weights do not tell experts_per_token, which is taken as %d.", c.ExpertsPerToken))
	}
	return counts, nil
}
