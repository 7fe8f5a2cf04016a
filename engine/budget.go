package main

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// minBulkWrite is the least write that counts as a transfer. Smaller ones need no share, and are never held up.
	minBulkWrite = 1 << 10

	// minWindow covers what netstack has promised in its handshake.
	minWindow = 128 << 10
	maxWindow = 8 << 20
	// On a short path a window over shortPathWindow only fills queues. A long one gets what maxBytesPerSecond needs.
	shortPathWindow   = 2 << 20
	maxBytesPerSecond = 500 << 20 // bytes a second
	// windowCost is the memory that a byte of window may come to: a small packet takes a whole page.
	windowCost = 6

	samplePeriod = time.Second
	// admissionTimeout is how long a new connection waits for memory before it is refused.
	admissionTimeout = 5 * time.Second
	// memoryRetry is the step in which connections and transfers wait for memory.
	memoryRetry = 20 * time.Millisecond
)

// budget shares the container's free memory out among the streams that are moving, as TCP buffers.
// Stalled streams still count, so each that stalls takes less than the last, and they never take all.
type budget struct {
	startLimiter
	limit     atomic.Int64
	free      atomic.Int64
	available atomic.Int64 // also counts the garbage that a collection would free
	full      atomic.Bool
	warnings  rate.Sometimes
	// Each gets a signal when the engine's use of it may be about to grow.
	wakeMemory, wakeThreads chan struct{}

	period                           atomic.Int64 // numbers the sample periods
	periodStarted                    time.Time
	activeStreams, lastActiveStreams atomic.Int64 // the streams of this period and of the last
	blockedStreams                   atomic.Int64 // those that are waiting to pass something on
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
	// Go lets garbage fill what is free, so only the use of the reserve shows that it cannot keep up.
	b.full.Store(free+min(garbage, b.limit.Load()/reserveDivisor/4) <= 0)
	if now.Sub(b.periodStarted) >= samplePeriod {
		b.periodStarted = now
		b.lastActiveStreams.Store(b.activeStreams.Swap(0))
		b.period.Add(1)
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

// admit waits until there is memory for another connection, and tells whether there is.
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
	lastPeriod int64 // the sample period that has this stream
}

// newWindow gives a writer that passes a stream on to another, and sizes the stream's buffer.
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
	w.written += int64(len(p))
	if period := b.period.Load(); w.lastPeriod != period {
		w.lastPeriod = period
		b.activeStreams.Add(1)
		b.wake()
	}
	// Four times what has passed keeps ahead of a sender's slow start.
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
