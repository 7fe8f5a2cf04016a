package main

import (
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A packet passes through five goroutines each way. With idle cores, Go wakes another thread at each
// step, which costs more than the step. So the engine runs on one thread until that is busy.

const (
	timerSlack = time.Millisecond
	threadPoll = 200 * time.Millisecond
	// Shares of the threads' time. The second is of the next smaller number of threads.
	addThreadsAt  = 0.6
	dropThreadsAt = 0.45
	// A transfer's steps are long enough to gain from running side by side, so it gets threads sooner.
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

// manageThreads runs for as long as the process lives, unless the user has chosen a number.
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
// monitor thread sleeps for 20 µs at a time, and waking it that often took a tenth of the CPU.
func setTimerSlack() {
	syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(timerSlack), 0)
}

func cpuTime() time.Duration {
	var used unix.Timespec
	unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used)
	return time.Duration(used.Nano())
}
