package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"
)

// Go's own collector paces itself by the size of the heap, which says little here. Each device
// holds 33 MB of 64 KiB packet buffers, and each queued packet one more, of which only the first
// page is ever touched. That stays so as long as they come fresh from the kernel: a buffer made
// from freed memory is zeroed, and all of it becomes resident. So the engine collects by what is
// resident, and gives back all that it freed. Only a transfer, which makes as much garbage as it
// moves bytes, uses freed memory again: taking fresh pages would cost it a fifth of its speed.

const (
	leastGarbage    = 8 << 20
	transferGarbage = 32 << 20
	mostGarbage     = 128 << 20
	// tidyAfter is the calm after which a little garbage is worth a collection.
	tidyAfter = 10 * time.Second
	// What has died since the last collection is garbage too, although nothing has grown.
	longestPause = 2 * time.Minute
	// poolLives is the number of collections that an unused buffer survives in a sync.Pool.
	poolLives = 2

	busyRate = 8 << 20 // bytes allocated in a second
	busyPoll = 20 * time.Millisecond
	calmPoll = 250 * time.Millisecond
)

type action int

const (
	wait action = iota
	reuse
	release
)

// sample is the process's memory at one time.
type sample struct {
	at                        time.Time
	resident, allocated, room int64
	transferring              bool
}

// collector decides when to collect. A collection costs in proportion to the floor.
type collector struct {
	floor     int64 // resident after the last release
	allocated int64 // up to the last collection
	last      time.Time
	owed      int // releases still needed to empty the pools
}

func (c *collector) decide(now sample) action {
	garbage, calm := now.resident-c.floor, now.at.Sub(c.last)
	switch {
	// Garbage may take half of the room that there was.
	case garbage > max(leastGarbage, min(now.room, max(mostGarbage, c.floor/2))):
		c.owed = poolLives
	case now.transferring && now.allocated-c.allocated > max(transferGarbage, c.floor/2):
		c.owed = poolLives + 1
		return reuse
	case calm < tidyAfter:
		return wait
	case garbage > leastGarbage/2+c.floor/16:
		c.owed = poolLives
	case c.owed > 0:
		c.owed--
	case calm < longestPause && now.room > 2*roomToStart:
		return wait
	}
	return release
}

// governMemory collects garbage and keeps the budget current, for as long as the process lives.
func governMemory(b *budget) {
	// One touched page would make a whole huge page resident.
	unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0)
	if _, err := residentBytes(); err != nil {
		return
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(-1)
	}
	limit, allocations := findContainer("/sys/fs/cgroup"), []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	look := func() sample {
		metrics.Read(allocations)
		resident, _ := residentBytes()
		return sample{time.Now(), resident, int64(allocations[0].Value.Uint64()), limit.room(), b.isBusy() && len(starting) == 0}
	}
	now, poll := look(), busyPoll
	c := collector{floor: now.resident, last: now.at}
	for {
		select {
		case <-time.After(poll):
		case <-b.stirred:
			time.Sleep(busyPoll)
		}
		before := now
		now = look()
		b.update(now.room, now.resident-c.floor, now.at)
		isGrowing := float64(now.allocated-before.allocated)/now.at.Sub(before.at).Seconds() > busyRate
		if poll = min(2*poll, calmPoll); isGrowing || now.room <= 0 {
			poll = busyPoll
		}
		switch c.decide(now) {
		case reuse:
			b.dirty.Store(true)
			runtime.GC()
			c.allocated, c.last = now.allocated, now.at
		case release:
			b.dirty.Store(false)
			debug.FreeOSMemory()
			now = look()
			c.floor, c.allocated, c.last = now.resident, now.allocated, now.at
			b.update(now.room, 0, now.at)
		}
	}
}
