package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"
)

const mib = 1 << 20

func TestRoomLeavesOutAReserveAndCountsCachedFilesAsFree(t *testing.T) {
	stat := "anon 5\nactive_file 30\ninactive_file 20\ntotal_active_file 30\n"
	for name, c := range map[string]struct {
		files map[string]string
		room  int64
	}{
		"cgroup v2":   {map[string]string{"memory.max": "800\n", "memory.current": "500\n", "memory.stat": stat}, 250},
		"cgroup v1":   {map[string]string{"memory/memory.limit_in_bytes": "800\n", "memory/memory.usage_in_bytes": "790\n", "memory/memory.stat": stat}, -40},
		"no limit v2": {map[string]string{"memory.max": "max\n", "memory.current": "500\n"}, unlimited},
		"no limit v1": {map[string]string{"memory/memory.limit_in_bytes": "9223372036854771712\n"}, unlimited},
		"no cgroup":   {nil, unlimited},
	} {
		root := t.TempDir()
		os.Mkdir(filepath.Join(root, "memory"), 0o755)
		for file, text := range c.files {
			os.WriteFile(filepath.Join(root, file), []byte(text), 0o644)
		}
		if room := findContainer(root).room(); room != c.room {
			t.Errorf("%s: room is %d, not %d", name, room, c.room)
		}
	}
}

func TestAWindowGrowsWithItsTrafficAndShrinksWithItsShare(t *testing.T) {
	b, size := newBudget(), int64(0)
	stream := b.meter(io.Discard, 30*time.Millisecond, func(to int64) { size = to })
	send := func(times, bytes int) int64 {
		for range times {
			stream.Write(make([]byte, bytes))
		}
		return size
	}
	if send(1000, 100) != smallestWindow || send(100, largeBuffer) < largestWindow*7/8 {
		t.Fatalf("with no limit the window is %d", size)
	}
	b.update(60*mib, 0, time.Now())
	b.holding.Add(9)
	if send(1, largeBuffer) != mib {
		t.Fatalf("beside nine stalled streams the window is %d", size)
	}
	b.update(-1, 0, time.Now())
	ended, end := context.WithCancel(t.Context())
	end()
	if send(1, largeBuffer) != smallestWindow || b.admit(ended) {
		t.Fatalf("with no room the window is %d, or a connection was let in", size)
	}
}

func TestTheCollectorActsOnGarbageAndThenComesToRest(t *testing.T) {
	start := time.Now()
	c := collector{floor: 100 * mib, last: start}
	for i, step := range []struct {
		after time.Duration
		now   sample
		want  action
	}{
		{0, sample{resident: 130 * mib, allocated: 900 * mib, room: unlimited}, wait},
		{0, sample{resident: 130 * mib, allocated: 900 * mib, room: unlimited, transferring: true}, reuse},
		{0, sample{resident: 130 * mib, room: 20 * mib, transferring: true}, release},
		{0, sample{resident: 300 * mib, room: unlimited}, release},
		{tidyAfter, sample{resident: 100 * mib, room: unlimited}, release},
		{tidyAfter, sample{resident: 100 * mib, room: unlimited}, release},
		{tidyAfter, sample{resident: 100 * mib, room: unlimited}, wait},
		{tidyAfter, sample{resident: 100 * mib, room: mib}, release},
		{longestPause, sample{resident: 100 * mib, room: unlimited}, release},
	} {
		step.now.at = start.Add(step.after)
		if got := c.decide(step.now); got != step.want {
			t.Errorf("step %d gave action %d, not %d", i, got, step.want)
		}
	}
}
