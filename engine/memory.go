package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Garbage may grow to the larger of these two before Go collects it. Go's default could double the heap.
	garbageBytes   = 24 << 20
	garbagePercent = 25
	// minGarbage keeps a pod at its memory limit from spending all its time on garbage collection.
	minGarbage = 4 << 20

	// idlePeriod is how long the engine must be idle before it returns freed memory to the kernel.
	idlePeriod = 5 * time.Second
	// shortagePeriod is how often even a busy engine returns memory, while a host or a connection waits for
	// it.
	shortagePeriod = 15 * time.Second

	busyRate = 8 << 20 // bytes allocated in a second
	busyPoll = 50 * time.Millisecond
	idlePoll = 500 * time.Millisecond
)

// heap is the Go runtime's memory statistics, in bytes.
type heap struct {
	held      int64 // taken from the kernel; Go's memory limit applies to this
	live      int64 // heap and stacks, at the last collection
	garbage   int64 // what a collection would free, if live has not grown since the last one
	allocated int64 // total since the process started
}

func readHeap() heap {
	samples := []metrics.Sample{
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
		{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/heap/allocs:bytes"},
	}
	metrics.Read(samples)
	at := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	return heap{held: at(0) - at(1), live: at(4) + at(5), garbage: max(at(2)+at(3)-at(4), 0), allocated: at(6)}
}

// goLimit lets Go grow by the container's free memory. This accounts for the proxy and the kernel's buffers,
// which are in the same container.
func (h heap) goLimit(free int64) int64 {
	return max(h.held+free, h.held-h.garbage+minGarbage)
}

func (h heap) gcPercent() int {
	return int(min(max(100*garbageBytes/max(h.live, 1), garbagePercent), 400))
}

func (b *budget) measure(c container, h heap) (limit, free int64) {
	limit, free = c.memory()
	b.limit.Store(limit)
	b.update(free, h.garbage, time.Now())
	return limit, free
}

// manageMemory updates the budget and the garbage collector's settings from the container's memory use. It
// never returns.
func manageMemory(b *budget, c container) {
	// Disable huge pages: using one small page would make a whole huge page resident.
	unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0)
	setsLimit, setsPercent := os.Getenv("GOMEMLIMIT") == "", os.Getenv("GOGC") == ""
	last, goLimit, percent := readHeap(), int64(0), 0
	baseline, polledAt, busyAt, releasedAt := last.held, time.Now(), time.Now(), time.Now()
	for poll := busyPoll; ; {
		h, now := readHeap(), time.Now()
		limit, free := b.measure(c, h)
		// Each of these calls stops all goroutines for a moment.
		if wanted := h.goLimit(free); setsLimit && limit != unlimited && differs(goLimit, wanted, minGarbage/4) {
			goLimit = wanted
			debug.SetMemoryLimit(wanted)
		}
		if wanted := h.gcPercent(); setsPercent && differs(int64(percent), int64(wanted), int64(wanted/8)) {
			percent = wanted
			debug.SetGCPercent(wanted)
		}

		isBusy := float64(h.allocated-last.allocated) > busyRate*max(now.Sub(polledAt), busyPoll).Seconds()
		if poll = min(2*poll, idlePoll); isBusy {
			poll, busyAt = busyPoll, now
		}
		last, polledAt, baseline = h, now, min(baseline, h.held)
		hasGrown := h.held > baseline+max(minGarbage, baseline/16)
		hasShortage := b.waiting.Load() > 0 || b.full.Load()
		if hasGrown && now.Sub(busyAt) > idlePeriod && now.Sub(releasedAt) > idlePeriod || hasShortage && now.Sub(releasedAt) > shortagePeriod {
			runtime.GC() // a buffer in a pool survives one collection
			debug.FreeOSMemory()
			baseline, releasedAt = readHeap().held, time.Now()
			continue
		}
		select {
		case <-time.After(poll):
		case <-b.wakeMemory:
			poll = busyPoll
			time.Sleep(busyPoll)
		}
	}
}

func differs(a, b, tolerance int64) bool {
	return max(a-b, b-a) > tolerance
}
