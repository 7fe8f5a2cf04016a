package main

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"tailscale.com/types/ipproto"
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

// stream is one side of a TCP connection.
type stream interface {
	// readChunk waits for data and calls to with it. It returns io.EOF for a FIN, and never for a reset.
	readChunk(to func([]byte)) error
	Write([]byte) (int, error)
	closeWrite()
	// isDelivered reports whether all written data has been acknowledged, or never can be.
	isDelivered() bool
	reset()
}

// acceptTCP is called for each SYN, in a goroutine of its own. A port that is not open gets a reset, because
// netstack's default would forward it to the pod's loopback.
func (d *device) acceptTCP(client, dialed netip.AddrPort) (handler func(net.Conn), intercept bool) {
	d.awaitListening(dialed.Port())
	isRouted, isOpen := d.lookUp(ipproto.TCP, dialed)
	if isRouted {
		return d.routeTCP(client, dialed)
	}
	if !isOpen || !d.acceptsConnections() {
		return nil, true
	}
	return func(conn net.Conn) {
		d.admitTCP(connectionEvent{Protocol: "TCP", Client: client, Dialed: dialed}, conn)
	}, true
}

func (d *device) admitTCP(opened connectionEvent, conn net.Conn) {
	if d.admit(admissionTimeout) {
		d.relayTCP(d.reportClient(opened), conn)
	} else {
		abort(conn)
	}
}

func abort(conn net.Conn) {
	if endpoint, _, err := endpointOf(conn); err == nil {
		endpoint.Abort()
	}
}

func (d *device) relayTCP(c *connection, conn net.Conn) {
	d.openTCP.Add(1)
	defer d.openTCP.Add(-1)
	defer conn.Close()
	endpoint, events, err := endpointOf(conn)
	if err == nil {
		relayTCP(c, newTailnetConn(endpoint, events), d.budget, d.settings.keepalive)
	}
	c.finish(err)
}

// relay copies between two streams. A FIN passes as a FIN and a reset as a reset, each after the data before
// it.
type relay struct {
	*connection
	peer, socket side
	peerClosed   <-chan struct{}
	hasFailed    atomic.Bool
}

type side struct {
	stream
	other *side
	// isDrained is set once this side has ended and all its data has been written to the other side.
	isDrained, isBroken atomic.Bool
}

// relayTCP returns once both sides have all of each other's data, or have been reset. Until then a
// drain counts the connection as open.
func relayTCP(c *connection, peer *tailnetConn, b *budget, keepalive time.Duration) {
	peer.keepAlive(keepalive)
	roundTrip := peer.roundTrip()
	peer.extendSlowStart(roundTrip)
	descriptor := c.awaitSocket()
	if descriptor == noSocket {
		peer.reset()
		return
	}
	socket, err := newSocket(descriptor)
	if err != nil {
		peer.reset()
		return
	}
	r := &relay{connection: c, peerClosed: peer.closed}
	r.peer.stream, r.peer.other, r.socket.stream, r.socket.other = peer, &r.socket, socket, &r.peer
	reset := sync.OnceFunc(func() {
		peer.reset()
		socket.reset()
	})
	stopReset := context.AfterFunc(c.ctx, reset)
	defer peer.watch(func() { r.fail(&r.peer) })()
	c.check.Store(new(func(now time.Time) {
		if peer.isDead(now, keepalive) || socket.isDead(now, keepalive) {
			c.cancel()
		} else if r.socket.isDrained.Load() && socket.isHungUp() {
			// An idle HTTP client may not close its side until its next request, and a drain would wait for that.
			peer.closeRead()
		}
	}))

	downloaded := make(chan struct{})
	go func() {
		r.copy(b.newWindow(peer, roundTrip, peer.setSendBuffer), &r.socket, &c.sent)
		close(downloaded)
		if !r.peer.isDrained.Load() && socket.awaitFailure() {
			r.fail(&r.socket)
		}
	}()
	r.copy(b.newWindow(socket, roundTrip, peer.setReceiveBuffer), &r.peer, &c.received)
	<-downloaded
	r.awaitDelivery(&r.peer)
	r.awaitDelivery(&r.socket)
	if stopReset() && !r.hasFailed.Load() {
		socket.close()
	} else {
		reset()
	}
}

// copy forwards the data from one side, until that side ends or the other side breaks.
func (r *relay) copy(to io.Writer, from *side, total *atomic.Int64) {
	var readErr, writeErr error
	write := func(data []byte) {
		var written int
		written, writeErr = to.Write(data)
		r.count(total, written)
	}
	for readErr == nil && writeErr == nil {
		readErr = from.readChunk(write)
	}
	if writeErr != nil {
		r.fail(from.other)
		return
	}
	if readErr == io.EOF {
		from.other.closeWrite()
	}
	from.isDrained.Store(true)
	if readErr != io.EOF || from.isBroken.Load() {
		r.fail(from)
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
