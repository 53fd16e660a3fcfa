package probe

import (
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// A mask is named by its pattern, and then by its kind unless it is bool. "-float" holds 0 and minus infinity,
// "-finite" holds other values too, and "-soft" has -1e4 in place of minus infinity, also in one whole row.
// "memory-" goes before those of cross-attention. An attention mask is causal, random, heads (random for each
// head) or band (near the diagonal). A padding mask is padding (at the end), left (at the start) or holes.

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
	return m.Causal || isCached(c) || c.HasHead() || m.Settings.Has("causal") && m.Settings.Apply(c).Causal
}

// masksFor fits a recipe's masks to a configuration, and reports whether the block can be sent them.
func (m *Maker) masksFor(c suite.Config, masks []string) ([]string, bool) {
	masks = list.Keep(masks, func(mask string) bool { return c.HasCrossAttention() || !ofMemory(mask) })
	alwaysCausal := m.alwaysCausal(c)
	for _, mask := range masks {
		ownPattern := !ofMemory(mask) && !isPadding(mask)
		switch {
		case alwaysCausal && ownPattern && !isCausal(mask),
			isCached(c) && mask != "causal" && mask != "memory-padding",
			c.Layer == suite.BERT && mask != "padding",
			c.HasHead() && mask != "causal" && mask != "padding" && mask != "memory-padding":
			return nil, false
		}
	}
	if alwaysCausal && !slices.ContainsFunc(masks, isCausal) {
		masks = append(masks, "causal")
	}
	return masks, true
}

func addMask(made tensorfile.Tensors, size Size, mask string) {
	c, keys, owner := size.Config, size.Length, "src"
	switch {
	case c.HasHead() && isCausal(mask):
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

	if _, kind := parseMask(mask); kind == "" {
		made[name] = onDemand(shape, func() tensor.Tensor[bool] { return drawMask(mask, shape, true, nil) })
	} else {
		made[name] = onDemand(shape, func() tensor.Tensor[float64] { return drawFloatMask(mask, shape) }).As(tensorfile.DType(c.DType))
	}
	if isPadding(mask) && owner == "memory" && c.HasEncoder() {
		made["src_key_padding_mask"] = made[name] // or the encoder would rightly mix the padding in
	}
}

// CausalMask hides from each query the keys after it.
func CausalMask(length int) *tensorfile.Tensor {
	return tensorfile.From(drawMask("causal", []int{length, length}, true, nil))
}

func drawFloatMask(mask string, shape []int) tensor.Tensor[float64] {
	switch _, kind := parseMask(mask); kind {
	case "finite":
		return drawMask(mask, shape, spec.Hidden, func(row, key int, generator *rand.Rand) float64 {
			return float64(1-2*((row+key)%2)) * (0.5 + generator.Float64())
		})
	case "soft":
		const soft = -1e4
		values := drawMask(mask, shape, float64(soft), nil)
		for key := range shape[len(shape)-1] {
			values.Data[key] = soft
		}
		return values
	}
	return drawMask(mask, shape, spec.Hidden, nil)
}

// drawMask puts hidden where the mask hides a key, and what shown gives, if it is not nil, at every other key but the first.
func drawMask[T bool | float64](mask string, shape []int, hidden T, shown func(row, key int, generator *rand.Rand) T) tensor.Tensor[T] {
	pattern, _ := parseMask(mask)
	values, generator, keys := tensor.New[T](shape...), random(mask), shape[len(shape)-1]
	rows := len(values.Data) / keys
	// In a random mask the first row hides a key, the last hides none, and every row keeps the first key.
	hides := func(row, key int) bool {
		return key > 0 && (row == 0 && key == keys-1 || row < rows-1 && generator.Float64() < 0.4)
	}
	switch pattern {
	case "causal":
		hides = func(row, key int) bool { return key > row }
	case "padding":
		hides = func(row, key int) bool { return Token{Example: row, Position: key, Length: keys}.Padded() }
	case "band": // at a long length, this and the next hide whole tiles of keys
		hides = func(row, key int) bool { return max(row*keys/rows-key, key-row*keys/rows) > keys/4 }
	case "left":
		hides = func(row, key int) bool { return key < keys*(3-turn(row)%4)/5 }
	case "holes":
		hides = func(row, key int) bool { return key > 0 && key < keys-1 && (key+row)%3 == 1 }
	}
	for row := range rows {
		for key := range keys {
			if hides(row, key) {
				values.Data[row*keys+key] = hidden
			} else if shown != nil && key > 0 {
				values.Data[row*keys+key] = shown(row, key, generator)
			}
		}
	}
	return values
}

func addKeepMasks(made tensorfile.Tensors, size Size) {
	m := size.Config.Model()
	for _, block := range m.Blocks() {
		keep := func(site string, shape ...int) {
			if site == "" {
				return
			}
			site = block.Scope() + site
			made["keep."+site] = onDemand(shape, func() tensor.Tensor[bool] {
				mask, generator := tensor.New[bool](shape...), random(site)
				for i := range mask.Data {
					mask.Data[i] = generator.Float64() >= m.Dropout
				}
				return mask
			})
		}
		for _, branch := range block.Branches() {
			length, keys := size.lengths(m, block, branch.Attention)
			if keep(branch.Dropout.Path, size.laidOut(length, m.Width)...); branch.Attention != nil {
				keep(branch.Attention.Path, size.Batch, branch.Attention.Heads, length, keys)
			} else {
				keep(branch.MLP.Dropout.Path, size.laidOut(length, branch.MLP.Up.Out)...)
			}
		}
	}
}
