package probe

import (
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// inputs says how a case's sequences differ from plain random ones.
type inputs struct {
	// small, if not 0, is the size of the values, give or take a factor of ten from token to token.
	small float64
	mean  float64
	// alike makes every token the same.
	alike bool
	// replaced says which tokens get other values.
	replaced func(t Token) bool
}

// Token is a place in a sequence.
type Token struct {
	Example, Position, Length int
	InMemory                  bool
}

// Padded reports whether the padding masks made here hide the token. Each example has its own length.
func (t Token) Padded() bool { return t.Position >= t.Length-(t.Example+1)%min(t.Length, 4) }

// Last reports whether the token ends the block's own sequence.
func (t Token) Last() bool { return !t.InMemory && t.Position == t.Length-1 }

func (m *Maker) makeInputs(size Size, in inputs, masks []string) tensorfile.Tensors {
	c, made := size.Config, tensorfile.Tensors{}
	dtype, own, memory := tensorfile.DType(c.DType), "src", "memory"
	if c.HasCrossAttention() {
		if own = "tgt"; c.Layer == suite.Transformer {
			memory = "src"
		}
		made[memory] = tensorfile.From(in.sequence(memory, size, size.Memory, c.DModel)).As(dtype)
	}
	outputWidth := c.DModel
	switch c.Layer {
	case suite.GPT:
		made["input_ids"], outputWidth = in.ids("input_ids", size, c.VocabSize), c.VocabSize
	case suite.BERT:
		made["input_ids"], made["token_type_ids"] = in.ids("input_ids", size, c.VocabSize), in.ids("token_type_ids", size, c.TypeVocabSize)
	default:
		made[own] = tensorfile.From(in.sequence(own, size, size.Length, c.DModel)).As(dtype)
	}
	if c.Loss != "" {
		made["targets"] = inputs{}.ids("targets", size, c.VocabSize)
	} else if c.Gradients {
		made["grad_output"] = tensorfile.From(inputs{}.sequence("grad_output", size, size.Length, outputWidth)).As(dtype)
	}
	for _, mask := range masks {
		addMask(made, size, own, mask)
	}
	if c.DropsOut() {
		m.addKeepMasks(made, size)
	}
	return made
}

// sequence draws example by example, so that a smaller batch is the start of a larger one.
func (in inputs) sequence(name string, size Size, length, width int) tensor.Tensor[float64] {
	x := tensor.New[float64](size.laidOut(length, width)...)
	generator, other := random(name), random("other "+name)
	inMemory := name == "memory" || name == "src" && size.Config.HasCrossAttention()
	for example := range size.Batch {
		for position := range length {
			if in.alike {
				generator = random(name)
			}
			row := example*length + position
			if !size.Config.BatchFirst {
				row = position*size.Batch + example
			}
			scale := 1.0
			if in.small != 0 {
				scale = in.small * math.Pow(10, 2*generator.Float64()-1)
			}
			replace := in.replaced != nil && in.replaced(Token{example, position, length, inMemory})
			for feature := range width {
				value := generator.NormFloat64()
				if replace {
					value = other.NormFloat64()
				}
				x.Data[row*width+feature] = scale*(value+0.3) + in.mean
			}
		}
	}
	return x
}

func (s Size) laidOut(length, width int) []int {
	if s.Config.BatchFirst {
		return []int{s.Batch, length, width}
	}
	return []int{length, s.Batch, width}
}

func (in inputs) ids(name string, size Size, count int) *tensorfile.Tensor {
	ids, generator := tensor.New[int64](size.Batch, size.Length), random(name)
	for i := range ids.Data {
		id := generator.IntN(count)
		if in.alike {
			id = 0
		}
		if in.replaced != nil && in.replaced(Token{Example: i / size.Length, Position: i % size.Length, Length: size.Length}) {
			id = (id + 1) % count
		}
		ids.Data[i] = int64(id)
	}
	return tensorfile.From(ids)
}

// A mask is named by its pattern (causal, random, heads or padding), then "-float" if it holds 0 and minus
// infinity or "-finite" if it holds other values too. "memory-" goes before those of cross-attention.

func isCausal(mask string) bool { return strings.HasPrefix(mask, "causal") }

func ofMemory(mask string) bool { return strings.HasPrefix(mask, "memory-") }

func isPadding(mask string) bool { return strings.Contains(mask, "padding") }

// masksFor fits a recipe's masks to a configuration, and reports whether the block can be sent them.
func (m *Maker) masksFor(c suite.Config, masks []string) ([]string, bool) {
	masks = slices.Clone(masks)
	if !c.HasCrossAttention() {
		masks = slices.DeleteFunc(masks, ofMemory)
	}
	cached := c.Chunks != nil || c.Generate > 0
	alwaysCausal := m.Causal || cached || c.Layer == suite.GPT || m.Settings.Has("causal") && m.Settings.Apply(c).Causal
	for _, mask := range masks {
		ownPattern := !ofMemory(mask) && !isPadding(mask)
		switch {
		case alwaysCausal && ownPattern && !isCausal(mask),
			cached && mask != "causal" && mask != "memory-padding",
			c.Layer == suite.BERT && mask != "padding",
			c.Layer == suite.GPT && mask != "causal" && mask != "padding":
			return nil, false
		}
	}
	if alwaysCausal && !slices.ContainsFunc(masks, isCausal) {
		masks = append(masks, "causal")
	}
	return masks, true
}

func addMask(made tensorfile.Tensors, size Size, own, mask string) {
	c, keys, owner := size.Config, size.Length, own
	if c.Layer == suite.GPT && isCausal(mask) {
		return
	}
	if ofMemory(mask) {
		keys, owner = size.Memory, "memory"
	}
	pattern, kind, _ := strings.Cut(strings.TrimPrefix(mask, "memory-"), "-")
	name, shape := owner+"_mask", []int{size.Length, keys}
	switch pattern {
	case "padding":
		name, shape = owner+"_key_padding_mask", []int{size.Batch, keys}
	case "heads":
		shape = []int{size.Batch * c.NHead, size.Length, keys}
	}

	hidden, added, generator := tensor.New[bool](shape...), tensor.New[float64](shape...), random(mask)
	for i := range hidden.Data {
		row, key := i/keys, i%keys
		switch pattern {
		case "causal":
			hidden.Data[i] = key > row
		case "padding":
			hidden.Data[i] = Token{Example: row, Position: key, Length: keys}.Padded()
		default: // the first row hides a key, the last hides none, and every row keeps the first key
			hidden.Data[i] = key > 0 && (i == keys-1 || i < len(hidden.Data)-keys && generator.Float64() < 0.4)
		}
		if hidden.Data[i] {
			added.Data[i] = spec.Hidden
		} else if kind == "finite" && key > 0 {
			added.Data[i] = float64(1-2*((row+key)%2)) * (0.5 + generator.Float64())
		}
	}
	if made[name] = tensorfile.From(hidden); kind != "" {
		made[name] = tensorfile.From(added).As(tensorfile.DType(c.DType))
	}
	if pattern == "padding" && owner == "memory" && c.Layer == suite.Transformer {
		made["src_key_padding_mask"] = made[name] // or the encoder would rightly mix the padding in
	}
}

func (m *Maker) addKeepMasks(made tensorfile.Tensors, size Size) {
	c := size.Config
	for _, layer := range spec.Layers(c) {
		keep := func(site string, shape ...int) {
			if m.DropoutSites != nil && !slices.Contains(m.DropoutSites, site) {
				return
			}
			mask, generator := tensor.New[bool](shape...), random(layer.Scope+site)
			for i := range mask.Data {
				mask.Data[i] = generator.Float64() >= c.Dropout
			}
			made["keep."+layer.Scope+site] = tensorfile.From(mask)
		}
		length := size.Length
		if c.Layer == suite.Transformer && !layer.Decoder {
			length = size.Memory
		}
		keep("self_attn", size.Batch, c.NHead, length, length)
		keep("dropout", size.laidOut(length, c.DimFeedforward)...)
		keep("dropout1", size.laidOut(length, c.DModel)...)
		keep("dropout2", size.laidOut(length, c.DModel)...)
		if layer.Decoder {
			keep("multihead_attn", size.Batch, c.NHead, length, size.Memory)
			keep("dropout3", size.laidOut(length, c.DModel)...)
		}
	}
}
