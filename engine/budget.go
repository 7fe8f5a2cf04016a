package main

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// minBulkWrite is the smallest write that counts as a bulk transfer. Smaller writes need no share of the
	// budget, and are never delayed.
	minBulkWrite = 1 << 10

	// minWindow covers the window that netstack has already advertised in the handshake.
	minWindow = 128 << 10
	maxWindow = 8 << 20
	// On a path with a short round trip, a window above shortPathWindow only fills queues. A longer path
	// gets the window that it needs to reach maxBytesPerSecond.
	shortPathWindow   = 2 << 20
	maxBytesPerSecond = 500 << 20
	// windowCost is how many bytes of memory one byte of window can use, as a small packet takes a whole
	// page.
	windowCost = 6

	samplePeriod = time.Second
	// admissionTimeout is how long a new connection waits for memory before it is refused.
	admissionTimeout = 5 * time.Second
	// memoryRetry is how long a connection or a transfer sleeps each time that it finds no free memory.
	memoryRetry = 20 * time.Millisecond
)

// budget divides the container's free memory among the active streams, as TCP buffers. Blocked streams still
// count, so each new stream gets a smaller share, and together they never use all the memory.
type budget struct {
	startLimiter
	limit     atomic.Int64
	free      atomic.Int64
	available atomic.Int64 // free memory, plus the garbage that a collection would free
	full      atomic.Bool
	warnings  rate.Sometimes
	// These wake manageMemory and manageThreads when the load may be about to grow.
	wakeMemory, wakeThreads chan struct{}

	period                           atomic.Int64 // the number of the current sample period
	periodStarted                    time.Time
	activeStreams, lastActiveStreams atomic.Int64 // streams with a bulk write in this period, and in the last
	blockedStreams                   atomic.Int64 // streams that are blocked in a write
	bulkWrites                       atomic.Int64
}

func newBudget() *budget {
	b := &budget{wakeMemory: make(chan struct{}, 1), wakeThreads: make(chan struct{}, 1)}
	b.slots, b.warnings.Interval = make(chan struct{}, startSlots), 10*time.Second
	b.update(unlimited, 0, time.Now())
	return b
}

func (b *budget) update(free, garbage int64, now time.Time) {
	b.free.Store(free)
	b.available.Store(free + garbage)
	// Go lets garbage fill the free memory, so no free memory is normal. The container is full only when the
	// garbage collector cannot keep up, and the engine starts to use the reserve.
	b.full.Store(free+min(garbage, b.limit.Load()/reserveDivisor/4) <= 0)
	if now.Sub(b.periodStarted) >= samplePeriod {
		b.periodStarted = now
		b.lastActiveStreams.Store(b.activeStreams.Swap(0))
		b.period.Add(1)
	}
}

// report tells the proxy how much memory its own buffers may take. It never returns.
func (b *budget) report(emit func(event)) {
	for range time.Tick(reportPeriod) {
		if b.limit.Load() != unlimited {
			emit(event{Event: eventMemory, Available: max(b.available.Load(), 0)})
		}
	}
}

func (b *budget) wake() {
	wake(b.wakeMemory)
	wake(b.wakeThreads)
}

func (b *budget) share() int64 {
	streams := max(1, b.activeStreams.Load(), b.lastActiveStreams.Load()) + b.blockedStreams.Load()
	return max(b.available.Load()/windowCost/streams, minWindow)
}

// admit waits until there is memory for another connection. It returns false if it gives up.
func (b *budget) admit(ctx context.Context, timeout time.Duration) bool {
	for deadline := time.Now().Add(timeout); b.full.Load(); time.Sleep(memoryRetry) {
		if ctx.Err() != nil || !time.Now().Before(deadline) {
			return false
		}
	}
	return true
}

// window is one direction's TCP buffer. It grows with the traffic, up to the budget's share.
type window struct {
	budget     *budget
	to         io.Writer
	resize     func(int64)
	maxSize    int64
	size       int64
	written    int64
	lastPeriod int64 // the last sample period that counted this stream as active
}

// newWindow wraps a writer, and calls resize to fit the stream's TCP buffer to its traffic.
func (b *budget) newWindow(to io.Writer, roundTrip time.Duration, resize func(int64)) io.Writer {
	resize(minWindow)
	maxSize := min(max(int64(roundTrip.Seconds()*maxBytesPerSecond), shortPathWindow), maxWindow)
	return &window{budget: b, maxSize: maxSize, to: to, resize: resize, size: minWindow}
}

func (w *window) Write(p []byte) (int, error) {
	if len(p) < minBulkWrite {
		return w.to.Write(p)
	}
	b := w.budget
	b.bulkWrites.Add(1)
	w.written += int64(len(p))
	if period := b.period.Load(); w.lastPeriod != period {
		w.lastPeriod = period
		b.activeStreams.Add(1)
		b.wake()
	}
	// A window of four times the bytes written stays ahead of the sender's slow start.
	want := min(max(4*w.written, minWindow), w.maxSize, b.share())
	if want > w.size+w.size/8 || want < w.size/2 {
		w.size = want
		w.resize(want)
	}
	if b.full.Load() {
		time.Sleep(memoryRetry)
	}
	b.blockedStreams.Add(1)
	defer b.blockedStreams.Add(-1)
	return w.to.Write(p)
}
