package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

const mib = 1 << 20

func TestFreeMemoryExcludesAReserveAndIncludesCachedFiles(t *testing.T) {
	stat := "anon 5\nactive_file 30\ninactive_file 20\ntotal_active_file 30\n"
	statV2 := "anon 200\nfile 150\nkernel 20\nsock 130\nshmem 100\nfile_mapped 9\ninactive_anon 300\nactive_anon 0\n" +
		"inactive_file 20\nactive_file 30\nslab_reclaimable 7\nslab_unreclaimable 3\nslab 10\nworkingset_activate_file 4\n"
	for name, c := range map[string]struct {
		files map[string]string
		free  int64
	}{
		"cgroup v2":                       {map[string]string{"memory.max": "800\n", "memory.current": "500\n", "memory.stat": stat}, 250},
		"cgroup v1":                       {map[string]string{"memory/memory.limit_in_bytes": "800\n", "memory/memory.usage_in_bytes": "790\n", "memory/memory.stat": stat}, -40},
		"no limit v2":                     {map[string]string{"memory.max": "max\n", "memory.current": "500\n"}, unlimited},
		"no limit v1":                     {map[string]string{"memory/memory.limit_in_bytes": "9223372036854771712\n"}, unlimited},
		"v2 with tmpfs, sockets and slab": {map[string]string{"memory.max": "800\n", "memory.high": "max\n", "memory.current": "500\n", "memory.stat": statV2}, 257},
		"v2 with memory.high":             {map[string]string{"memory.max": "800\n", "memory.high": "640\n", "memory.current": "500\n"}, 60},
		"v2 with the node's hierarchy":    {map[string]string{"memory.stat": stat, "kubepods/pod/memory.max": "800\n", "kubepods/pod/memory.current": "600\n"}, 100},
		"no cgroup":                       {nil, unlimited},
	} {
		root := t.TempDir()
		for file, text := range c.files {
			os.MkdirAll(filepath.Dir(filepath.Join(root, file)), 0o755)
			os.WriteFile(filepath.Join(root, file), []byte(text), 0o644)
		}
		if _, free := findContainer(root, "0::/kubepods/pod\n").memory(); free != c.free {
			t.Errorf("%s: free memory is %d, not %d", name, free, c.free)
		}
	}
}

func TestAWindowGrowsWithItsTrafficAndShrinksWithItsShare(t *testing.T) {
	b, size := newBudget(), int64(0)
	stream := b.newWindow(io.Discard, 30*time.Millisecond, func(to int64) { size = to })
	send := func(times, bytes int) int64 {
		for range times {
			stream.Write(make([]byte, bytes))
		}
		return size
	}
	if send(1000, 100) != minWindow || send(100, chunkSize) < maxWindow*7/8 {
		t.Fatalf("with no limit the window is %d", size)
	}
	b.update(60*mib, 0, time.Now())
	b.blockedStreams.Add(9)
	if send(1, chunkSize) != mib {
		t.Fatalf("with nine blocked streams the window is %d", size)
	}
	b.update(-1, 0, time.Now())
	ended, end := context.WithCancel(t.Context())
	end()
	if send(1, chunkSize) != minWindow || b.admit(ended, admissionTimeout) {
		t.Fatalf("with no free memory the window is %d, or a connection was admitted", size)
	}
}

func TestGoMemoryLimitFollowsFreeMemoryAndAllowsSomeGarbage(t *testing.T) {
	h := heap{held: 500 * mib, live: 400 * mib, garbage: 50 * mib}
	if under, over := h.goLimit(100*mib), h.goLimit(-80*mib); under != 600*mib || over != 450*mib+minGarbage {
		t.Errorf("the limits are %d and %d MiB", under/mib, over/mib)
	}
	if large, small := h.gcPercent(), (heap{live: garbageBytes / 2}).gcPercent(); large != garbagePercent || small != 200 {
		t.Errorf("garbage may be %d%% of a large heap, and %d%% of a small one", large, small)
	}
}

func TestAHostKeepsItsStartSlotUntilItHasANetworkMapOrTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := newBudget(), time.Now()
		take := func() *startSlot { return b.waitToStart(t.Context(), nil) }
		first := take()
		for range startSlots - 1 {
			take()
		}
		time.AfterFunc(time.Second, first.release)
		if take(); time.Since(start) != time.Second {
			t.Fatalf("the next host started after %v", time.Since(start))
		}
		if take(); time.Since(start) != slotTimeout {
			t.Fatalf("while other hosts get no network map, the next host started after %v", time.Since(start))
		}
	})
}

func TestAHostWaitsForMemoryAndReportsTheShortage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget()
		b.limit.Store(100 * mib)
		b.setPeerCount(2000)
		b.update(40*mib, 0, time.Now())
		time.AfterFunc(time.Minute, func() { b.update(60*mib, 0, time.Now()) })
		var reports []*shortage
		start := time.Now()
		b.waitToStart(t.Context(), func(missing *shortage) { reports = append(reports, missing) })
		want := shortage{LimitBytes: 100 * mib, Peers: 2000, HostBytes: bytesPerHost + 2000*bytesPerPeer}
		if time.Since(start) < time.Minute || len(reports) != 2 || *reports[0] != want || reports[1] != nil {
			t.Fatalf("it started after %v, and reported %v", time.Since(start), reports)
		}

		// The free memory does not yet account for the first host's network map.
		soon, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if b.waitToStart(soon, nil) != nil {
			t.Fatal("a second host was given the same memory")
		}
	})
}

func TestThreadsFollowTheLoadWithoutFlapping(t *testing.T) {
	threads := 1
	for i, step := range []struct {
		cores float64
		want  int
	}{{0.7, 1}, {0.95, 2}, {0.95, 2}, {1.9, 4}, {3.9, 6}, {6, 6}, {1.5, 3}, {1.5, 3}, {1.2, 2}, {0.7, 2}, {0.6, 1}} {
		if threads = nextThreads(threads, 6, step.cores); threads != step.want {
			t.Fatalf("step %d gave %d threads, not %d", i, threads, step.want)
		}
	}
}
