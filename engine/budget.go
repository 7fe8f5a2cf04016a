package main

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// bulk is the least write that is not just chatter, which needs no share and is never held up.
	bulk = 1 << 10

	// smallestWindow covers what netstack has promised in its handshake.
	smallestWindow = 128 << 10
	largestWindow  = 8 << 20
	// On a short path a window over shortPathWindow only fills queues. A long one gets what fastestPath needs.
	shortPathWindow = 2 << 20
	fastestPath     = 500 << 20 // bytes a second
	// windowCost is the memory that a byte of window may come to: a small packet takes a whole page.
	windowCost = 6

	// roomToStart keeps hosts from taking the memory that their connections need.
	roomToStart = 16 << 20

	censusPeriod = time.Second
	// admissionPatience is how long a new connection waits for memory before it is refused.
	admissionPatience = 5 * time.Second
)

// budget shares the container's free memory out among the streams that are moving, as TCP buffers.
// Stalled streams still count, so each that stalls takes less than the last, and they never take all.
type budget struct {
	room atomic.Int64 // with the garbage that a collection would free
	full atomic.Bool
	// dirty is set while freed memory is kept for use again.
	dirty      atomic.Bool
	complaints rate.Sometimes
	stirred    chan struct{} // a sign that memory may be growing

	census        atomic.Int64 // numbers the periods
	censusStarted time.Time
	moving, moved atomic.Int64 // the streams of this period and of the last
	holding       atomic.Int64 // those that are waiting to pass something on
}

func newBudget() *budget {
	b := &budget{stirred: make(chan struct{}, 1), complaints: rate.Sometimes{Interval: 10 * time.Second}}
	b.update(unlimited, 0, time.Now())
	return b
}

func (b *budget) update(room, garbage int64, now time.Time) {
	b.room.Store(room + max(garbage, 0))
	b.full.Store(room <= 0)
	if now.Sub(b.censusStarted) >= censusPeriod {
		b.censusStarted = now
		b.moved.Store(b.moving.Swap(0))
		b.census.Add(1)
	}
}

func (b *budget) stir() {
	select {
	case b.stirred <- struct{}{}:
	default:
	}
}

func (b *budget) isBusy() bool {
	return b.moving.Load()+b.moved.Load() > 0
}

func (b *budget) share() int64 {
	streams := max(1, b.moving.Load(), b.moved.Load()) + b.holding.Load()
	return max(b.room.Load()/windowCost/streams, smallestWindow)
}

// admit waits until there is memory for another connection, and tells whether there is.
func (b *budget) admit(ctx context.Context) bool {
	for deadline := time.Now().Add(admissionPatience); b.full.Load(); time.Sleep(busyPoll) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// window is one direction's TCP buffer. It grows with the traffic, up to the budget's share.
type window struct {
	budget  *budget
	to      io.Writer
	resize  func(int64)
	largest int64
	size    int64
	passed  int64
	counted int64 // the census that has this stream
}

// meter gives a writer that passes a stream on to another, and sizes the stream's buffer.
func (b *budget) meter(to io.Writer, roundTrip time.Duration, resize func(int64)) io.Writer {
	resize(smallestWindow)
	largest := min(max(int64(roundTrip.Seconds()*fastestPath), shortPathWindow), largestWindow)
	return &window{budget: b, largest: largest, to: to, resize: resize, size: smallestWindow}
}

func (w *window) Write(p []byte) (int, error) {
	if len(p) < bulk {
		return w.to.Write(p)
	}
	b := w.budget
	w.passed += int64(len(p))
	if census := b.census.Load(); w.counted != census {
		w.counted = census
		b.moving.Add(1)
		b.stir()
	}
	// Four times what has passed keeps ahead of a sender's slow start.
	want := min(max(4*w.passed, smallestWindow), w.largest, b.share())
	if want > w.size+w.size/8 || want < w.size/2 {
		w.size = want
		w.resize(want)
	}
	if b.full.Load() {
		time.Sleep(busyPoll)
	}
	b.holding.Add(1)
	defer b.holding.Add(-1)
	return w.to.Write(p)
}
