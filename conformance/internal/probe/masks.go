package probe

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// A mask is named by its pattern, then "-float" if it holds 0 and minus infinity or "-finite" if it holds other
// values too. "memory-" goes before those of cross-attention. An attention mask is causal, random, or heads
// (random for each head). A padding mask is padding (at the end), left (at the start) or holes (anywhere).

func isCausal(mask string) bool { return strings.HasPrefix(mask, "causal") }

func ofMemory(mask string) bool { return strings.HasPrefix(mask, "memory-") }

func parseMask(mask string) (pattern, kind string) {
	pattern, kind, _ = strings.Cut(strings.TrimPrefix(mask, "memory-"), "-")
	return pattern, kind
}

func isPadding(mask string) bool {
	pattern, _ := parseMask(mask)
	return pattern == "padding" || pattern == "left" || pattern == "holes"
}

func isCached(c suite.Config) bool { return c.Chunks != nil || c.Generate > 0 }

func (m *Maker) alwaysCausal(c suite.Config) bool {
	return m.Causal || isCached(c) || c.Layer == suite.GPT || m.Settings.Has("causal") && m.Settings.Apply(c).Causal
}

// masksFor fits a recipe's masks to a configuration, and reports whether the block can be sent them.
func (m *Maker) masksFor(c suite.Config, masks []string) ([]string, bool) {
	masks = slices.Clone(masks)
	if !c.HasCrossAttention() {
		masks = slices.DeleteFunc(masks, ofMemory)
	}
	alwaysCausal := m.alwaysCausal(c)
	for _, mask := range masks {
		ownPattern := !ofMemory(mask) && !isPadding(mask)
		switch {
		case alwaysCausal && (ownPattern && !isCausal(mask) || mask == "left"), // left padding would empty the first rows
			isCached(c) && mask != "causal" && mask != "memory-padding",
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

func (m *Maker) addMask(made tensorfile.Tensors, size Size, mask string) {
	c, keys, owner := size.Config, size.Length, "src"
	switch {
	case c.Layer == suite.GPT && isCausal(mask):
		return
	case ofMemory(mask):
		keys, owner = size.Memory, "memory"
	case c.HasCrossAttention():
		owner = "tgt"
	}
	name, shape := owner+"_mask", []int{size.Length, keys}
	if pattern, _ := parseMask(mask); isPadding(mask) {
		name, shape = owner+"_key_padding_mask", []int{size.Batch, keys}
	} else if pattern == "heads" {
		shape = []int{size.Batch * c.NHead, size.Length, keys}
	}

	dtype := tensorfile.DType(c.DType)
	if _, kind := parseMask(mask); kind == "" {
		dtype = tensorfile.Bool
	}
	key := fmt.Sprint(mask, shape, dtype) // long masks are large, so cases share them
	if m.masks == nil {
		m.masks = map[string]*tensorfile.Tensor{}
	}
	if m.masks[key] == nil {
		m.masks[key] = drawMask(mask, shape, dtype)
	}
	made[name] = m.masks[key]
	if isPadding(mask) && owner == "memory" && c.Layer == suite.Transformer {
		made["src_key_padding_mask"] = made[name] // or the encoder would rightly mix the padding in
	}
}

func drawMask(mask string, shape []int, dtype tensorfile.DType) *tensorfile.Tensor {
	pattern, kind := parseMask(mask)
	hidden, generator, keys := tensor.New[bool](shape...), random(mask), shape[len(shape)-1]
	rows := len(hidden.Data) / keys
	// In a random mask the first row hides a key, the last hides none, and every row keeps the first key.
	hides := func(row, key int) bool {
		return key > 0 && (row == 0 && key == keys-1 || row < rows-1 && generator.Float64() < 0.4)
	}
	switch pattern {
	case "causal":
		hides = func(row, key int) bool { return key > row }
	case "padding":
		hides = func(row, key int) bool { return Token{Example: row, Position: key, Length: keys}.Padded() }
	case "left":
		hides = func(row, key int) bool { return Token{Example: row, Position: keys - 1 - key, Length: keys}.Padded() }
	case "holes":
		hides = func(row, key int) bool { return key > 0 && key < keys-1 && (key+row)%3 == 1 }
	}
	var added tensor.Tensor[float64]
	if kind != "" {
		added = tensor.New[float64](shape...)
	}
	for row := range rows {
		for key := range keys {
			switch i := row*keys + key; {
			case !hides(row, key):
				if kind == "finite" && key > 0 {
					added.Data[i] = float64(1-2*((row+key)%2)) * (0.5 + generator.Float64())
				}
			case kind == "":
				hidden.Data[i] = true
			default:
				added.Data[i] = spec.Hidden
			}
		}
	}
	if kind == "" {
		return tensorfile.From(hidden)
	}
	return tensorfile.From(added).As(dtype)
}

func addKeepMasks(made tensorfile.Tensors, size Size) {
	c := size.Config
	for _, layer := range spec.Layers(c) {
		keep := func(site string, shape ...int) {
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
