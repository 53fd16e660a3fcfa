package probe

import (
	"math"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// inputs says how a case's sequences differ from plain random ones.
type inputs struct {
	// small, if not 0, is the size of the values, give or take a factor of ten from token to token.
	small float64
	mean  float64
	// common, if not 0, is the size of a part that all tokens share.
	common float64
	// alike makes every token the same.
	alike bool
	// replaced says which tokens get other values.
	replaced func(t Token) bool
	// signs makes every value 1 or -1. A token that is replaced is then negated.
	signs bool
}

// Token is a place in a sequence.
type Token struct {
	Example, Position, Length int
	InMemory                  bool
}

// Padded reports whether the padding masks made here hide the token. Each example has its own length.
func (t Token) Padded() bool {
	step := max(1, t.Length/32) // a single key would be lost among thousands
	return t.Position >= t.Length-(turn(t.Example)+1)%min(t.Length, 4)*step
}

// turn counts examples unevenly, so that no power of two is a period of their padding.
func turn(example int) int { return example + example/4 + example/16 + example/32 }

// Last reports whether the token ends the block's own sequence.
func (t Token) Last() bool { return !t.InMemory && t.Position == t.Length-1 }

func (m *Maker) makeInputs(size Size, in inputs, masks []string) tensorfile.Tensors {
	c, made := size.Config, tensorfile.Tensors{}
	outputWidth := c.DModel
	if c.HasHead() {
		outputWidth = c.VocabSize
	}
	switch {
	case c.Layer == suite.Seq2Seq:
		source := size
		source.Length = size.Memory
		made["input_ids"], made["decoder_input_ids"] = in.ids("input_ids", source, c.VocabSize), in.ids("decoder_input_ids", size, c.VocabSize)
	case c.IsModel():
		if made["input_ids"] = in.ids("input_ids", size, c.VocabSize); c.TypeVocabSize > 0 {
			made["token_type_ids"] = in.ids("token_type_ids", size, c.TypeVocabSize)
		}
	case c.HasEncoder():
		made["src"], made["tgt"] = in.sequence("src", size, size.Memory, c.DModel), in.sequence("tgt", size, size.Length, c.DModel)
	case c.HasCrossAttention():
		made["memory"], made["tgt"] = in.sequence("memory", size, size.Memory, c.DModel), in.sequence("tgt", size, size.Length, c.DModel)
	default:
		made["src"] = in.sequence("src", size, size.Length, c.DModel)
	}
	if c.Loss != "" {
		made["targets"] = inputs{}.ids("targets", size, c.VocabSize)
	} else if c.Gradients {
		made["grad_output"] = inputs{}.sequence("grad_output", size, size.Length, outputWidth)
	}
	for _, mask := range masks {
		addMask(made, size, mask)
	}
	if c.DropsOut() {
		addKeepMasks(made, size)
	}
	return made
}

func (in inputs) sequence(name string, size Size, length, width int) *tensorfile.Tensor {
	draw := func() tensor.Tensor[float64] { return in.draw(name, size, length, width) }
	return onDemand(size.laidOut(length, width), draw).As(tensorfile.DType(size.Config.DType))
}

// draw goes example by example, so that a smaller batch is the start of a larger one.
func (in inputs) draw(name string, size Size, length, width int) tensor.Tensor[float64] {
	x := tensor.New[float64](size.laidOut(length, width)...)
	generator, other := random(name), random("other "+name)
	inMemory := name == "memory" || name == "src" && size.Config.HasCrossAttention()
	common := make([]float64, width)
	for feature, shared := 0, random("common"); feature < width; feature++ {
		common[feature] = in.common * shared.NormFloat64()
	}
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
			if token := x.Data[row*width:][:width]; in.signs {
				if drawSigns(token, size.Config.HeadWidth(), generator); in.alike {
					drawSigns(token, size.Config.HeadWidth(), nil)
				}
				if replace {
					floats.Scale(-1, token)
				}
				continue
			}
			for feature := range width {
				value := generator.NormFloat64()
				if replace {
					value = other.NormFloat64()
				}
				x.Data[row*width+feature] = scale*(value+0.3) + in.mean + common[feature]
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
		if size.Config.SkipPadding && name == "input_ids" && i%7 == 1 {
			id = min(size.Config.PositionOffset, count) - 1
		}
		if in.alike {
			id = 0
		}
		if in.replaced != nil && in.replaced(Token{Example: i / size.Length, Position: i % size.Length, Length: size.Length, InMemory: name == "input_ids" && size.Config.HasEncoder()}) {
			id = (id + 1) % count
		}
		ids.Data[i] = int64(id)
	}
	return tensorfile.From(ids)
}
