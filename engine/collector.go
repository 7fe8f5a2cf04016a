package main

import (
	"os"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"
)

// Go's own collector paces itself by the size of the heap, which says little here. Each device
// holds 33 MB of 64 KiB packet buffers, and each queued packet one more, of which only the first
// page is ever touched. That stays so as long as they come fresh from the kernel: a buffer made
// from freed memory is zeroed, and all of it becomes resident. So the engine collects by what is
// resident, and always gives back all that it freed.

const (
	leastGarbage = 8 << 20
	usualGarbage = 64 << 20
	// tidyAfter is the calm after which a little garbage is worth a collection.
	tidyAfter = 10 * time.Second
	// poolLives is the number of collections that an unused buffer survives in a sync.Pool.
	poolLives = 2

	busyPoll = 20 * time.Millisecond
	calmPoll = time.Second
)

// collector decides when to collect.
type collector struct {
	floor int64 // resident after the last collection
	last  time.Time
	owed  int // collections still needed to empty the pools
}

func (c *collector) isDue(resident, room int64, now time.Time) bool {
	garbage := resident - c.floor
	// A collection costs in proportion to the floor. It starts when half of the room that there was is used.
	if garbage > max(leastGarbage, min(room, max(usualGarbage, c.floor/2))) {
		c.owed = poolLives
		return true
	}
	if now.Sub(c.last) < tidyAfter {
		return false
	}
	if garbage > leastGarbage/2+c.floor/16 {
		c.owed = poolLives
		return true
	}
	c.owed--
	return c.owed >= 0
}

// governMemory collects garbage and keeps the budget current, for as long as the process lives.
func governMemory(b *budget) {
	// One touched page would make a whole huge page resident.
	unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0)
	resident, err := residentBytes()
	if err != nil {
		return
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(-1)
	}
	c, limit, poll := collector{floor: resident}, findContainer("/sys/fs/cgroup"), busyPoll
	for {
		select {
		case <-time.After(poll):
		case <-b.stirred:
			time.Sleep(busyPoll)
		}
		before := resident
		resident, _ = residentBytes()
		room := limit.room()
		b.update(room, resident-c.floor, time.Now())
		if c.isDue(resident, room, time.Now()) {
			debug.FreeOSMemory()
			resident, _ = residentBytes()
			c.floor, c.last = resident, time.Now()
			b.update(limit.room(), 0, time.Now())
		}
		if poll = min(2*poll, calmPoll); resident-before > 1<<20 || room <= 0 {
			poll = busyPoll
		}
	}
}
