package onnxrun

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

// values reads "ids int64 ? 3, mask bool ? 3".
func values(text string) (all []onnxfile.Value) {
	for part := range strings.SplitSeq(text, ", ") {
		words := strings.Fields(part)
		v := onnxfile.Value{Name: words[0], DType: tensorfile.DType(words[1]), Axes: []onnxfile.Axis{}}
		for _, word := range words[2:] {
			size, err := strconv.Atoi(word)
			if err != nil {
				size = -1
			}
			v.Axes = append(v.Axes, onnxfile.Axis{Size: size})
		}
		all = append(all, v)
	}
	return all
}

func text(mask, types []int64) *suite.Case {
	row := func(values ...int64) *tensorfile.Tensor { return tensorfile.From(tensor.Of(values, 1, 3)) }
	return &suite.Case{Inputs: tensorfile.Tensors{"input_ids": row(7, 8, 9), "attention_mask": row(mask...), "token_type_ids": row(types...)}}
}

func TestInputsAreMatchedByNameMeaningAndShape(t *testing.T) {
	plain, padded := text([]int64{1, 1, 1}, []int64{0, 0, 0}), text([]int64{1, 1, 0}, []int64{0, 0, 0})
	for _, test := range []struct {
		inputs string
		c      *suite.Case
		want   string
	}{
		{"segment_ids int32 ? ?, input_mask int32 ? ?, input.1 int32 ? ?", padded, "input.1[7 8 9] input_mask[1 1 0] segment_ids[0 0 0]"},
		{"a int64 ? ?, b int64 ? ?", padded, "a[7 8 9] b[1 1 0]"},
		{"tokens int64 1 3, src_key_padding_mask bool 1 3", padded, "src_key_padding_mask[0 0 1] tokens[7 8 9]"},
		{"input_ids int64 ? ?, position_ids int64 ? ?, past_key_values.0.key float32 ? 2 ? 4, use_cache_branch bool 1", plain,
			"input_ids[7 8 9] past_key_values.0.key[] position_ids[0 1 2] use_cache_branch[0]"},
		{"input_ids int64 ? ?", padded, "the file takes no attention_mask"},
		{"input_ids int64 ? ?", text([]int64{1, 1, 1}, []int64{0, 1, 1}), "the file takes no token_type_ids"},
		{"input_ids int64 ? 8", plain, "the file takes only input_ids int64 (?, 8)"},
	} {
		b, err := bind(values(test.inputs), []*suite.Case{test.c})
		require.NoError(t, err)
		fed, got := b.feed(test.c)
		for _, name := range fed.Names() {
			given, err := tensorfile.Values[int64](fed[name])
			require.NoError(t, err)
			got += fmt.Sprintf(" %s%v", name, given.Data)
		}
		assert.Equal(t, test.want, strings.TrimSpace(got))
	}

	_, err := bind(values("input_ids int64 ? ?, image float32 ? 3 8 8"), []*suite.Case{plain})
	assert.ErrorContains(t, err, "the file takes image float32 (?, 3, 8, 8), and the reference is called with nothing like it")
}

func TestWhatAFileHasFixed(t *testing.T) {
	f := &File{Model: &onnxfile.Model{
		Inputs:  values("features float32 2 80 3000, mask bool 7 7, decoder_input_ids int64 2 ?"),
		Outputs: values("logits float32 2 5 9"),
		Tensors: tensorfile.Tensors{"w": tensorfile.From(tensor.New[float32](4, 4)).As(tensorfile.Float16)},
	}}
	assert.Equal(t, []Input{{[]int{2, 80, 3000}, true}, {[]int{2, -1}, false}}, f.Fixed())
	assert.Equal(t, "float16", f.DType())
}

func TestAPastIsPairedWithItsPresentByName(t *testing.T) {
	model := &onnxfile.Model{
		Inputs:  values("input_ids int64 ? ?, attention_mask int64 ? ?, past_key_values.0.key float32 ? 2 ? 4, past_key_values.0.value float32 ? 2 ? 4"),
		Outputs: values("logits float32 ? ? 9, present.0.value float32 ? 2 ? 4, present.0.key float32 ? 2 ? 4"),
	}
	assert.Equal(t, &decoding{
		Past:  map[string]string{"past_key_values.0.key": "present.0.key", "past_key_values.0.value": "present.0.value"},
		Roles: map[string]string{"input_ids": "piece", "attention_mask": "so far"},
	}, decodingOf(model, "logits"))
	model.Outputs = model.Outputs[:1]
	assert.Nil(t, decodingOf(model, "logits"))
}
