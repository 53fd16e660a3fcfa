package tensorfile_test

import (
	"flag"
	"runtime/debug"
	"testing"

	"github.com/nlpodyssey/gopickle/pytorch"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

var benchFile = flag.String("file", "testdata/saved/views.pt", "the float32 torch.save `file` that BenchmarkLoad reads")

// BenchmarkLoad reads every value of a file into fresh memory, beside gopickle's own loader.
func BenchmarkLoad(b *testing.B) {
	for name, load := range map[string]func() (any, error){
		"tensorfile": func() (any, error) { return loadAll(*benchFile) },
		"gopickle":   func() (any, error) { return pytorch.Load(*benchFile) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				_, err := load()
				require.NoError(b, err)
				b.StopTimer()
				debug.FreeOSMemory() // a program loads its model once, into pages that it has not yet touched
				b.StartTimer()
			}
		})
	}
}

func loadAll(path string) ([][]float32, error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var all [][]float32
	for _, t := range file.Tensors {
		values, err := tensorfile.Values[float32](t)
		if err != nil {
			return nil, err
		}
		all = append(all, values.Data)
	}
	return all, nil
}
