package inspect

import (
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/gguffile"
)

// GGUF is the Format of a GGUF file, whose data is never read.
const GGUF tensorfile.Format = "GGUF"

// SummariseGGUF describes the tensors that a GGUF file has under a prefix, with their axes in PyTorch's order.
func SummariseGGUF(file *gguffile.File, prefix string) *Summary {
	s := &Summary{Format: GGUF, Metadata: file.Metadata, Architectures: []Architecture{}, Tensors: []Tensor{}}
	if len(file.Paths) > 1 {
		s.Shards = file.Paths
	}
	for _, info := range file.Tensors {
		if prefix != "" && !strings.HasPrefix(info.Name+".", strings.TrimSuffix(prefix, ".")+".") {
			continue
		}
		t := Tensor{Name: info.Name, DType: tensorfile.DType(info.Type.String()), Role: Parameter}
		for _, size := range slices.Backward(info.Dimensions) {
			t.Shape = append(t.Shape, int(size))
		}
		s.Tensors, s.Parameters, s.Bytes = append(s.Tensors, t), s.Parameters+int64(info.Elements()), s.Bytes+int64(info.Bytes())
	}
	return s
}
