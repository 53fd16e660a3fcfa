package bench

import (
	"runtime"
	"sync"
	"time"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

const (
	sweepBytes = 1 << 30 // well beyond the caches
	lineWords  = 8
)

// bandwidth measures the bytes a second that the threads can read from main memory. It is the best of
// several tries, and of several numbers of streams, since processors differ in how many they prefetch.
func bandwidth(threads int) float64 {
	words := hugeBuffer(sweepBytes / 8)
	best, share := 0.0, len(words)/threads
	for range 3 {
		for _, streams := range []int{1, 2, 4, 8, 16} {
			var group sync.WaitGroup
			start := time.Now()
			for thread := range threads {
				group.Go(func() { runtime.KeepAlive(sweep(words[thread*share:][:share], streams)) })
			}
			group.Wait()
			best = max(best, sweepBytes/time.Since(start).Seconds())
		}
	}
	return best
}

// hugeBuffer returns memory that has been written to, from goblock's own allocator, so that it has the
// page size that weights have.
func hugeBuffer(count int) []float64 {
	const width = 1024
	pass, _ := op.NewPass[float64](op.Options{}) // the default kernels always exist
	table := op.NewParam(tensor.New[float64](1, width))
	return pass.Embed(table, op.Layout{Batch: 1, Length: count / width}, nil, 1).Data
}

// sweep reads one word of each cache line, which brings in all of it.
func sweep(words []float64, streams int) (zeros int) {
	length := len(words) / streams
	for offset := 0; offset < length; offset += lineWords {
		for at := offset; at < streams*length; at += length {
			if words[at] == 0 {
				zeros++
			}
		}
	}
	return zeros
}
