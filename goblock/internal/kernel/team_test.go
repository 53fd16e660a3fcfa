package kernel

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const muchWork = 1 << 30

func withCores(t *testing.T, cores int) {
	before := runtime.GOMAXPROCS(cores)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func TestEveryTaskRunsOnce(t *testing.T) {
	withCores(t, 5)
	var callers sync.WaitGroup
	for range 3 {
		callers.Go(func() {
			e := NewEngine(portable[float32](), 0)
			for tasks := range 300 {
				runs := make([]int, tasks%40) // plain memory, for the race detector to watch
				e.team.run(funcJob(func(task, _ int) { runs[task]++ }), len(runs), muchWork)
				for _, count := range runs {
					assert.Equal(t, 1, count)
				}
			}
		})
	}
	callers.Wait()
}

func TestHelpersComeAndGo(t *testing.T) {
	withCores(t, 3)
	idle := func() bool { return busy.Load() == 0 }
	assert.Eventually(t, idle, time.Minute, time.Millisecond)

	// No task ends until three run at once, which only helpers can bring about.
	var running atomic.Int32
	NewEngine(portable[float32](), 0).team.run(funcJob(func(_, _ int) {
		for running.Add(1); running.Load() < 3; {
			runtime.Gosched()
		}
	}), 3, muchWork)
	assert.Eventually(t, idle, time.Minute, time.Millisecond, "a helper is still there")
}

func TestThreadsFollowGOMAXPROCS(t *testing.T) {
	withCores(t, 4)
	free, limited := NewEngine(portable[float32](), 0), NewEngine(portable[float32](), 3)
	assert.Equal(t, []int{4, 3}, []int{free.Threads(), limited.Threads()})
	runtime.GOMAXPROCS(2)
	free.Refresh()
	limited.Refresh()
	assert.Equal(t, []int{2, 2}, []int{free.Threads(), limited.Threads()})
}
