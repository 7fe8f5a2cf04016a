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
	// Threads are doubled when they are busier than addThreadsAt. They are halved when the remaining threads
	// would be less busy than dropThreadsAt.
	addThreadsAt  = 0.6
	dropThreadsAt = 0.45
	// The steps of a bulk transfer are long enough to gain from running in parallel, so its CPU time counts
	// more.
	transferWeight = 2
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
	for used, at := cpuTime(), time.Now(); ; {
		select {
		case <-time.After(time.Second):
		case <-b.wakeThreads:
			used, at = cpuTime(), time.Now()
			time.Sleep(threadPoll)
		}
		usedBefore, before := used, at
		used, at = cpuTime(), time.Now()
		cores := (used - usedBefore).Seconds() / at.Sub(before).Seconds()
		if b.activeStreams.Load()+b.lastActiveStreams.Load() > 0 {
			cores *= transferWeight
		}
		wanted := nextThreads(threads, maxThreads, cores)
		if wanted > threads {
			wake(b.wakeThreads)
		}
		if wanted != threads {
			threads = wanted
			runtime.GOMAXPROCS(threads)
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
