package main

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// chunkSize is the largest number of full segments that netstack sends as one packet, in bytes.
	chunkSize = 54 * 1200
	// resetDelay is how long a reset waits for the data that was sent before it to be delivered.
	resetDelay = 3 * time.Second

	firstDeliveryPoll = 10 * time.Millisecond
	maxDeliveryPoll   = 500 * time.Millisecond
)

// chunks is a pool of buffers. A connection holds one only while it has data, as most connections are idle.
var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

var errIdle = errors.New("the connection is idle")

// stream is one side of a TCP connection.
type stream interface {
	// readChunk waits for data and calls to with it. It returns io.EOF for a FIN, and never for a reset.
	readChunk(to func([]byte)) error
	// dismiss makes readChunk return errIdle instead of waiting.
	dismiss()
	// whenReadable runs read in a new goroutine, once readChunk has something to return.
	whenReadable(read func())
	Write([]byte) (int, error)
	closeWrite()
	// isDelivered reports whether all written data has been acknowledged, or never can be.
	isDelivered() bool
	reset()
}

// parkedReader holds the work of a reader that has no goroutine. Its stack would be most of an idle connection's memory.
type parkedReader struct{ read atomic.Pointer[func()] }

func (p *parkedReader) park(read func()) { p.read.Store(&read) }
func (p *parkedReader) isParked() bool   { return p.read.Load() != nil }

func (p *parkedReader) resume() {
	if read := p.read.Swap(nil); read != nil {
		go (*read)()
	}
}

// relay copies between two streams. A FIN passes as a FIN and a reset as a reset, each after the data before
// it.
type relay struct {
	*connection
	peer, socket side
	peerClosed   <-chan struct{}
	hasFailed    atomic.Bool
	// copying counts the directions that have not ended. The last calls end.
	copying atomic.Int32
	end     func()
}

type side struct {
	stream
	other *side
	// window writes this side's data to the other side, and total counts it.
	window io.Writer
	total  *atomic.Int64
	// isDrained is set once this side has ended and all its data has been written to the other side.
	isDrained, isBroken atomic.Bool
	// afterEnd runs when the side has no more data.
	afterEnd func()
}

// relayTCP calls done once both sides have all of each other's data, or have been reset. Until then a
// drain counts the connection as open.
func relayTCP(c *connection, peer *tailnetConn, b *budget, keepalive time.Duration, done func()) {
	peer.keepAlive(keepalive)
	descriptor := c.awaitSocket()
	socket, err := newSocket(descriptor, c.table.poller)
	if err != nil {
		peer.reset()
		done()
		return
	}
	r, roundTrip := &relay{connection: c, peerClosed: peer.closed}, peer.download.roundTrip
	r.peer = side{stream: peer, other: &r.socket, total: &c.received, window: b.newWindow(socket, roundTrip, peer.setReceiveBuffer)}
	r.socket = side{stream: socket, other: &r.peer, total: &c.sent, window: b.newWindow(peer, roundTrip, peer.setSendBuffer)}
	r.socket.afterEnd = func() {
		if !r.peer.isDrained.Load() && socket.awaitFailure() {
			r.fail(&r.socket)
		}
	}
	reset := sync.OnceFunc(func() {
		peer.reset()
		socket.reset()
	})
	stopReset, stopWatching := context.AfterFunc(c.ctx, reset), peer.watch(func() { r.fail(&r.peer) })
	r.end = func() {
		r.awaitDelivery(&r.peer)
		r.awaitDelivery(&r.socket)
		if stopReset() && !r.hasFailed.Load() {
			socket.close()
		} else {
			reset()
		}
		stopWatching()
		done()
	}
	carried := int64(-1)
	c.check.Store(new(func(now time.Time) {
		if peer.isDead(now, keepalive) || socket.isDead(now, keepalive) {
			c.cancel()
		} else if r.socket.isDrained.Load() && socket.isHungUp() {
			// An idle HTTP client may not close its side until its next request, and a drain would wait for that.
			peer.closeRead()
		}
		before := carried
		if carried = c.received.Load() + c.sent.Load(); carried == before {
			peer.dismiss()
			socket.dismiss()
		}
	}))
	r.copying.Store(2)
	go r.copy(&r.socket)
	r.copy(&r.peer)
}

// copy forwards the data from one side, until that side ends or is idle, or the other side breaks.
func (r *relay) copy(from *side) {
	growStack()
	var readErr, writeErr error
	write := func(data []byte) {
		var written int
		written, writeErr = from.window.Write(data)
		r.count(from.total, written)
	}
	for readErr == nil && writeErr == nil {
		readErr = from.readChunk(write)
	}
	if readErr == errIdle {
		from.whenReadable(func() { r.copy(from) })
		return
	} else if writeErr != nil {
		r.fail(from.other)
	} else {
		if readErr == io.EOF {
			from.other.closeWrite()
		}
		from.isDrained.Store(true)
		if readErr != io.EOF || from.isBroken.Load() {
			r.fail(from)
		}
	}
	if r.copying.Add(-1) == 0 {
		r.end()
	} else if from.afterEnd != nil {
		from.afterEnd()
	}
}

// fail resets the other side once it has received the broken side's data, or after resetDelay.
func (r *relay) fail(broken *side) {
	broken.isBroken.Store(true)
	if !r.hasFailed.Swap(true) {
		timer := time.AfterFunc(resetDelay, r.cancel)
		context.AfterFunc(r.ctx, func() { timer.Stop() })
	}
	if broken.isDrained.Load() {
		r.awaitDelivery(broken.other)
		r.cancel()
	}
}

// awaitDelivery polls, as neither netstack nor the kernel has an event for an empty send queue.
func (r *relay) awaitDelivery(to *side) {
	closed := r.peerClosed
	for pause := firstDeliveryPoll; !to.isBroken.Load() && !to.isDelivered(); pause = min(2*pause, maxDeliveryPoll) {
		select {
		case <-closed:
			closed = nil
		case <-time.After(pause):
		case <-r.ctx.Done():
			return
		}
	}
}
