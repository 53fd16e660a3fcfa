package main

import "math"

// Real is the type that the block computes in. With float32 here, the float64 cases are skipped.
type Real float64

// forward is the part to replace: call your own block here, and return Skip("why") for what it does not do.
// Only "output" is needed. To hand over more, return them under their stages' names, as in b.stages["norm1"]:
// each shows more exactly where a difference starts.
func forward(config Config, weights, inputs Tensors) (Tensors, error) {
	if config.Activation != "relu" && config.Activation != "gelu" {
		return nil, Skip("no " + config.Activation + " activation")
	}
	b := block{config, weights, inputs, Tensors{}}
	switch config.Layer {
	case "encoder":
		x := b.residual("1", inputs["src"], func(x Tensor) Tensor { return b.attention("self_attn", "src", x, x) })
		b.stages["output"] = b.residual("2", x, b.feedForward)
	case "decoder":
		x := b.residual("1", inputs["tgt"], func(x Tensor) Tensor { return b.attention("self_attn", "tgt", x, x) })
		x = b.residual("2", x, func(x Tensor) Tensor { return b.attention("multihead_attn", "memory", x, inputs["memory"]) })
		b.stages["output"] = b.residual("3", x, b.feedForward)
	default:
		return nil, Skip("no " + config.Layer + " layer")
	}
	return b.stages, nil
}

// block is PyTorch's nn.TransformerEncoderLayer and nn.TransformerDecoderLayer, written out.
type block struct {
	Config
	weights, inputs, stages Tensors
}

// residual adds a branch to x, with norm n before the branch or after the sum.
func (b block) residual(n string, x Tensor, branch func(Tensor) Tensor) Tensor {
	in := x
	if b.NormFirst {
		in = b.norm("norm"+n, x)
	}
	sum := like(x, b.DModel)
	copy(sum.Data, branch(in).Data)
	b.dropout("dropout"+n, sum.Data, 0)
	for i, value := range x.Data {
		sum.Data[i] += value
	}
	if b.NormFirst {
		return sum
	}
	return b.norm("norm"+n, sum)
}

func (b block) norm(name string, x Tensor) Tensor {
	gain, bias := b.weights[name+".weight"].Data, b.weights[name+".bias"].Data
	y := like(x, b.DModel)
	for start := 0; start < len(x.Data); start += b.DModel {
		row := x.Data[start : start+b.DModel]
		var mean, variance Real
		for _, value := range row {
			mean += value
		}
		mean /= Real(b.DModel)
		for _, value := range row {
			variance += (value - mean) * (value - mean)
		}
		deviation := Real(math.Sqrt(float64(variance)/float64(b.DModel) + b.LayerNormEps))
		for i, value := range row {
			y.Data[start+i] = (value - mean) / deviation * gain[i]
			if b.Bias {
				y.Data[start+i] += bias[i]
			}
		}
	}
	b.stages[name] = y
	return y
}

func (b block) feedForward(x Tensor) Tensor {
	hidden := b.linear("linear1.", x, 0, b.DimFeedforward)
	for i, value := range hidden.Data {
		if b.Activation == "gelu" {
			value *= Real(1+math.Erf(float64(value)/math.Sqrt2)) / 2
		} else {
			value = max(value, 0)
		}
		hidden.Data[i] = value
	}
	b.dropout("dropout", hidden.Data, 0)
	b.stages["linear2"] = b.linear("linear2.", hidden, 0, b.DModel)
	return b.stages["linear2"]
}

// attention takes its queries from x, and its keys and values from source. masks begins its masks' names.
func (b block) attention(name, masks string, x, source Tensor) Tensor {
	d, width := b.DModel, b.DModel/b.NHead
	q := b.linear(name+".in_proj_", x, 0, d)
	k := b.linear(name+".in_proj_", source, d, d)
	v := b.linear(name+".in_proj_", source, 2*d, d)
	mask, padding := keepMaskOf(b.inputs[masks+"_mask"]), keepMaskOf(b.inputs[masks+"_key_padding_mask"])

	batch, queries, keys := x.Shape[1], x.Shape[0], source.Shape[0]
	if b.BatchFirst {
		batch, queries, keys = x.Shape[0], x.Shape[1], source.Shape[1]
	}
	head := func(t Tensor, n, position, h int) []Real {
		row := position*batch + n
		if b.BatchFirst {
			row = n*t.Shape[1] + position
		}
		return t.Data[row*d+h*width:][:width]
	}

	context, scores, scale := like(x, d), make([]Real, keys), Real(1/math.Sqrt(float64(width)))
	headKeys, headValues := make([][]Real, keys), make([][]Real, keys)
	for n := range batch {
		for h := range b.NHead {
			for j := range keys {
				headKeys[j], headValues[j] = head(k, n, j, h), head(v, n, j, h)
			}
			for i := range queries {
				row := ((n*b.NHead+h)*queries + i) * keys // in a (batch, heads, queries, keys) tensor
				query, sum := head(q, n, i, h), head(context, n, i, h)
				for j, key := range headKeys {
					scores[j] = dot(query, key) * scale
				}
				mask.apply(scores, row)
				padding.apply(scores, n*keys)
				softmax(scores)
				b.dropout(name, scores, row)
				for j, weight := range scores {
					for f, value := range headValues[j] {
						sum[f] += weight * value
					}
				}
			}
		}
	}
	b.stages[name] = b.linear(name+".out_proj.", context, 0, d)
	return b.stages[name]
}

// linear applies count rows of a weight, from row first on. PyTorch stores a weight as (out, in).
func (b block) linear(prefix string, x Tensor, first, count int) Tensor {
	weight, bias := b.weights[prefix+"weight"], b.weights[prefix+"bias"]
	in, y := weight.Shape[1], like(x, count)
	for i := range y.Data {
		row, out := i/count, first+i%count
		y.Data[i] = dot(x.Data[row*in:][:in], weight.Data[out*in:][:in])
		if b.Bias {
			y.Data[i] += bias.Data[out]
		}
	}
	return y
}

// dropout applies the mask that PyTorch drew at a site, from an offset into it.
func (b block) dropout(site string, values []Real, offset int) {
	if !b.Training || b.Dropout == 0 {
		return
	}
	for i, kept := range b.inputs["keep."+site].Bools[offset:][:len(values)] {
		if values[i] /= Real(1 - b.Dropout); !kept {
			values[i] = 0
		}
	}
}

// keepMask says which keys may be seen, and what to add to their scores.
type keepMask struct {
	keep  []bool
	added []Real
}

// keepMaskOf reads one of PyTorch's masks, in which true hides a key, and so does -Inf. A block that takes only
// a keep-mask should skip a case in which anything is added.
func keepMaskOf(mask Tensor) keepMask {
	size := len(mask.Bools) + len(mask.Data)
	m := keepMask{make([]bool, size), make([]Real, size)}
	for i, hidden := range mask.Bools {
		m.keep[i] = !hidden
	}
	for i, value := range mask.Data {
		if m.keep[i] = !math.IsInf(float64(value), -1); m.keep[i] {
			m.added[i] = value
		}
	}
	return m
}

// apply masks one row of scores, from an offset into the mask. A 2-D mask repeats for each example and head.
func (m keepMask) apply(scores []Real, offset int) {
	if len(m.keep) == 0 {
		return // the case has no such mask
	}
	offset %= len(m.keep)
	for j := range scores {
		if scores[j] += m.added[offset+j]; !m.keep[offset+j] {
			scores[j] = Real(math.Inf(-1))
		}
	}
}

func softmax(scores []Real) {
	top := Real(math.Inf(-1))
	for _, score := range scores {
		top = max(top, score)
	}
	if math.IsInf(float64(top), -1) { // every key is hidden
		clear(scores)
		return
	}
	var sum Real
	for i, score := range scores {
		scores[i] = Real(math.Exp(float64(score - top)))
		sum += scores[i]
	}
	for i := range scores {
		scores[i] /= sum
	}
}

func dot(a, b []Real) (sum Real) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

// like returns zeros with x's batch and length, and the given number of features.
func like(x Tensor, features int) Tensor {
	return Tensor{Shape: []int{x.Shape[0], x.Shape[1], features}, Data: make([]Real, x.Shape[0]*x.Shape[1]*features)}
}
