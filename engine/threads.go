package main

import (
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A packet passes through five goroutines each way. If cores are idle, Go wakes another thread at each step,
// which costs more than the step itself. So the engine runs on one thread until that thread is busy.

const (
	timerSlack = time.Millisecond
	threadPoll = 200 * time.Millisecond
	// idleThreadPoll applies to a single thread, unless a transfer starts.
	idleThreadPoll = time.Second
	// Threads are doubled when they are busier than addThreadsAt. They are halved when the remaining threads
	// would be less busy than dropThreadsAt.
	addThreadsAt  = 0.8
	dropThreadsAt = 0.65
	// The steps of a bulk transfer are long enough to gain from running in parallel, so its CPU time counts
	// more.
	transferWeight = 2.7
)

// nextThreads doubles or halves the threads, given how many cores the engine has just kept busy.
func nextThreads(threads, maxThreads int, cores float64) int {
	if cores > addThreadsAt*float64(threads) {
		return min(2*threads, maxThreads)
	}
	if fewer := (threads + 1) / 2; cores < dropThreadsAt*float64(fewer) {
		return fewer
	}
	return threads
}

// manageThreads keeps adjusting GOMAXPROCS to the load, unless the user has set that variable.
func manageThreads(b *budget) {
	threads, maxThreads := runtime.GOMAXPROCS(0), runtime.GOMAXPROCS(0)
	if maxThreads == 1 || os.Getenv("GOMAXPROCS") != "" {
		return
	}
	for poll := threadPoll; ; {
		used, since, writes := cpuTime(), time.Now(), b.bulkWrites.Load()
		select {
		case <-time.After(poll):
		case <-b.wakeThreads:
			used, since = cpuTime(), time.Now()
			time.Sleep(threadPoll)
		}
		cores := (cpuTime() - used).Seconds() / time.Since(since).Seconds()
		if b.bulkWrites.Load() != writes {
			cores *= transferWeight
		}
		if wanted := nextThreads(threads, maxThreads, cores); wanted != threads {
			threads = wanted
			runtime.GOMAXPROCS(threads)
		}
		if poll = threadPoll; threads == 1 {
			poll = idleThreadPoll
		}
	}
}

// setTimerSlack lets the kernel wake the engine's threads a little late. While there is traffic, Go's
// monitor thread sleeps for 20 µs at a time, and waking it that often would take a tenth of the CPU time.
func setTimerSlack() {
	syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(timerSlack), 0)
}

func cpuTime() time.Duration {
	var used unix.Timespec
	unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used)
	return time.Duration(used.Nano())
}
