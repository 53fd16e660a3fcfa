package kernel

import (
	"runtime"
	"sync/atomic"
	"time"
)

// Work is estimated in vector operations, of which a core does several thousand a microsecond.
const (
	workToShare = 12_000 // pays for handing tasks to a helper that is already spinning
	workToHire  = 50_000 // pays for waking a thread
)

// helperPatience is how long a helper spins for another job before it ends. That bridges the gaps
// between operations and between calls, and an idle program keeps no goroutine at all.
const helperPatience = 200 * time.Microsecond

// busy counts the goroutines that all teams have at work, so that many callers at once do not each
// bring helpers of their own.
var busy atomic.Int32

// A Job is a number of independent tasks. worker says whose scratch memory a task may use.
type Job interface{ Do(task, worker int) }

// team runs jobs on the calling goroutine and on helpers. Each worker has a lane of consecutive
// tasks, which keeps its data in its own cache, and then takes what is left in the other lanes.
// So a helper that is late or absent delays nothing.
type team struct {
	lanes []lane
	cores atomic.Int32
	job   Job

	_      [lineBytes]byte
	epoch  atomic.Uint64 // odd while a job is open
	_      [lineBytes]byte
	inside atomic.Int32 // helpers that may be reading the job
}

type lane struct {
	next, end atomic.Int64
	staffed   atomic.Bool
	help      func() // made once, so that hiring allocates nothing
	_         [2 * lineBytes]byte
}

func newTeam(threads int) *team {
	t := &team{lanes: make([]lane, threads)}
	for worker := range t.lanes {
		t.lanes[worker].help = func() { t.help(worker) }
	}
	return t
}

// run returns when all tasks are done.
func (t *team) run(j Job, tasks, work int) {
	workers := min(len(t.lanes), tasks, work/workToShare+1)
	if workers > 1 {
		busy.Add(1)
		defer busy.Add(-1)
		workers = t.hire(workers, work)
	}
	if workers <= 1 {
		for task := range tasks {
			j.Do(task, 0)
		}
		return
	}
	t.job = j
	for i := range t.lanes {
		t.lanes[i].next.Store(int64(min(i, workers) * tasks / workers))
		t.lanes[i].end.Store(int64(min(i+1, workers) * tasks / workers))
	}
	t.epoch.Add(1)
	t.work(0)
	t.epoch.Add(1)
	for spins := 1; t.inside.Load() > 0; spins++ {
		if spins%spinsPerYield == 0 {
			runtime.Gosched()
		}
	}
}

const spinsPerYield = 1 << 15

// hire staffs up to wanted lanes, the caller's included, and returns how many are staffed.
func (t *team) hire(wanted, work int) int {
	for worker := 1; worker < wanted; worker++ {
		l := &t.lanes[worker]
		if l.staffed.Load() {
			continue
		}
		if work < workToHire*worker || busy.Load() >= t.cores.Load() {
			return worker
		}
		busy.Add(1)
		l.staffed.Store(true)
		go l.help()
	}
	return wanted
}

func (t *team) work(worker int) {
	for i := range t.lanes {
		l := &t.lanes[(worker+i)%len(t.lanes)]
		for end := l.end.Load(); l.next.Load() < end; {
			if task := l.next.Add(1) - 1; task < end {
				t.job.Do(int(task), worker)
			}
		}
	}
}

func (t *team) help(worker int) {
	for epoch, ok := t.await(0); ok; epoch, ok = t.await(epoch) {
		t.inside.Add(1)
		if t.epoch.Load() == epoch { // still open, so the caller will wait for us
			t.work(worker)
		}
		t.inside.Add(-1)
	}
	busy.Add(-1)
	t.lanes[worker].staffed.Store(false)
}

// await spins until a job later than done is open. It gives up when none comes, or when other
// callers need the core.
func (t *team) await(done uint64) (epoch uint64, ok bool) {
	var since time.Time
	for spins := 1; ; spins++ {
		if epoch = t.epoch.Load(); epoch%2 == 1 && epoch != done {
			return epoch, busy.Load() <= t.cores.Load()
		}
		if spins%spinsPerYield != 0 {
			continue
		}
		if since.IsZero() {
			since = time.Now()
		} else if time.Since(since) > helperPatience {
			return 0, false
		}
		runtime.Gosched()
	}
}
