package inspect

import (
	"context"
	"fmt"
	"io"
	"math"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

const (
	chunkElements = 16 << 10
	maxWorkers    = 4 // each may hold a block of a strided tensor
)

// Stats sums up a tensor's values. Min, Max and Mean are of the finite ones, and NaN if there are none.
type Stats struct {
	Min  float64 `json:"min"`
	Max  float64 `json:"max"`
	Mean float64 `json:"mean"`
	NaN  int     `json:"nan"`
	Inf  int     `json:"inf"`
}

// Read goes through the data of every readable tensor, and fails if any is damaged.
// With stats, it also sets the Stats of those that hold real numbers.
// progress is told of the bytes read, by several goroutines.
func (s *Summary) Read(ctx context.Context, stats bool, progress func(bytes int64)) error {
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for range min(runtime.GOMAXPROCS(0), maxWorkers) {
		group.Go(func() error {
			r := reader{make([]byte, 8*chunkElements), make([]float64, chunkElements), stats, progress}
			for i := int(taken.Add(1)) - 1; i < len(s.Tensors); i = int(taken.Add(1)) - 1 {
				if err := r.read(ctx, &s.Tensors[i]); err != nil {
					return fmt.Errorf("tensor %q: %w", s.Tensors[i].Name, err)
				}
			}
			return nil
		})
	}
	err := group.Wait()
	s.DataRead = err == nil
	return err
}

type reader struct {
	raw      []byte
	values   []float64
	stats    bool
	progress func(int64)
}

func (r reader) read(ctx context.Context, t *Tensor) error {
	if t.Unreadable != "" {
		return nil
	}
	data, err := t.stored.Reader()
	if err != nil {
		return err
	}
	measure := r.stats && t.DType.IsReal()
	stats := Stats{Min: math.Inf(1), Max: math.Inf(-1)}
	chunkBytes := int64(min(chunkElements*t.DType.Bits()/8, len(r.raw)))
	for left := t.stored.Bytes(); left > 0; left -= chunkBytes {
		raw := r.raw[:min(left, chunkBytes)]
		if _, err := io.ReadFull(data, raw); err != nil {
			return err
		}
		if measure {
			values := r.values[:len(raw)*8/t.DType.Bits()]
			if err := tensorfile.Decode(values, raw, t.DType); err != nil {
				return err
			}
			stats.add(values, 1/float64(t.Shape.Len()))
		}
		r.progress(int64(len(raw)))
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	if measure {
		stats.finish(t.Shape.Len())
		t.Stats = &stats
	}
	return nil
}

// add weighs each value as it is summed, so that the mean of huge values does not overflow.
func (s *Stats) add(values []float64, weight float64) {
	low, high, sum := s.Min, s.Max, 0.0
	for _, value := range values {
		if !(value >= low && value <= high) {
			switch {
			case math.IsNaN(value):
				s.NaN++
				continue
			case math.IsInf(value, 0):
				s.Inf++
				continue
			}
			low, high = min(low, value), max(high, value)
		}
		sum += value * weight
	}
	s.Min, s.Max, s.Mean = low, high, s.Mean+sum
}

func (s *Stats) finish(elements int) {
	if finite := elements - s.NaN - s.Inf; finite > 0 {
		s.Mean *= float64(elements) / float64(finite)
	} else {
		s.Min, s.Max, s.Mean = math.NaN(), math.NaN(), math.NaN()
	}
}
