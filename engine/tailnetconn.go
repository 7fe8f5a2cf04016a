package main

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

const (
	shortPathRoundTrip = 10 * time.Millisecond
	// shortPathPackets is a congestion window that keeps both ends of a short path busy.
	shortPathPackets = 1024
)

var errPeerLost = errors.New("the peer reset the connection or stopped answering")

// tailnetConn is the tailnet's side of a TCP connection.
type tailnetConn struct {
	endpoint           tcpip.Endpoint
	events             *waiter.Queue
	readable, writable chan struct{}
	// closed is closed when netstack has no more to send or receive.
	closed          chan struct{}
	sentFIN, gotFIN atomic.Bool

	// Only pass uses space, only Write uses pending, and only isDead uses the others.
	readBuffer     tcpip.SliceWriter
	pending        bytes.Reader
	segments       uint64
	lastReceivedAt time.Time
	polledAt       time.Time
}

func newTailnetConn(endpoint tcpip.Endpoint, events *waiter.Queue) *tailnetConn {
	return &tailnetConn{
		endpoint: endpoint, events: events,
		readable: make(chan struct{}, 1), writable: make(chan struct{}, 1), closed: make(chan struct{}),
	}
}

func (c *tailnetConn) state() tcp.EndpointState {
	return tcp.EndpointState(c.endpoint.State())
}

// watch must come before any read or write. It calls onFailure if the connection breaks, even while
// nothing is reading it, as after a half-close.
func (c *tailnetConn) watch(onFailure func()) (stop func()) {
	var ended sync.Once
	// netstack may hold the endpoint's lock here.
	notify := func(happened waiter.EventMask) {
		state := c.state()
		if state == tcp.StateCloseWait || state == tcp.StateLastAck || state == tcp.StateClosing {
			c.gotFIN.Store(true)
		}
		isOver := state == tcp.StateError || state == tcp.StateClose || state == tcp.StateTimeWait
		if isOver {
			ended.Do(func() {
				// A reset that follows the peer's FIN leaves the state Close, and not Error.
				if state == tcp.StateError || !c.sentFIN.Load() {
					go onFailure()
				}
				close(c.closed)
			})
		}
		if isOver || happened&waiter.ReadableEvents != 0 {
			wake(c.readable)
		}
		if isOver || happened&waiter.WritableEvents != 0 {
			wake(c.writable)
		}
	}
	entry := waiter.NewFunctionEntry(waiter.ReadableEvents|waiter.WritableEvents|waiter.EventErr|waiter.EventHUp, notify)
	c.events.EventRegister(&entry)
	notify(0)
	return func() { c.events.EventUnregister(&entry) }
}

func (c *tailnetConn) readChunk(to func([]byte)) error {
	for {
		chunk := chunks.Get().(*[chunkSize]byte)
		c.readBuffer = chunk[:]
		result, err := c.endpoint.Read(&c.readBuffer, tcpip.ReadOptions{})
		if c.readBuffer = nil; err == nil {
			to(chunk[:result.Count])
		}
		chunks.Put(chunk)
		switch err.(type) {
		case nil:
			return nil
		case *tcpip.ErrWouldBlock:
			<-c.readable
		default:
			// netstack reports a reset only once, perhaps to Write, and after that as an end.
			if c.gotFIN.Load() || c.state() != tcp.StateError {
				return io.EOF
			}
			return errPeerLost
		}
	}
}

func (c *tailnetConn) Write(data []byte) (written int, failure error) {
	defer c.pending.Reset(nil)
	for written < len(data) {
		c.pending.Reset(data[written:])
		n, err := c.endpoint.Write(&c.pending, tcpip.WriteOptions{Atomic: true})
		written += int(n)
		if _, isFull := err.(*tcpip.ErrWouldBlock); isFull {
			<-c.writable
		} else if err != nil {
			return written, errPeerLost
		}
	}
	return written, nil
}

func (c *tailnetConn) closeWrite() {
	c.sentFIN.Store(true)
	c.endpoint.Shutdown(tcpip.ShutdownWrite)
}

// isDelivered may be asked only after the last write.
func (c *tailnetConn) isDelivered() bool {
	switch c.state() {
	case tcp.StateFinWait1, tcp.StateClosing, tcp.StateLastAck:
		return false
	case tcp.StateEstablished, tcp.StateCloseWait:
		// netstack does not tell the size of its send queue, but a buffer of one byte has room only if that is empty.
		c.setSendBuffer(1)
		return c.endpoint.Readiness(waiter.WritableEvents)&waiter.WritableEvents != 0
	default:
		return true
	}
}

func (c *tailnetConn) reset() {
	c.endpoint.Abort()
}

// keepAlive has a silent peer probed early enough that an outage of one period never looks like two.
// The probes never end the connection themselves; isDead does.
func (c *tailnetConn) keepAlive(period time.Duration) {
	c.endpoint.SetSockOpt(new(tcpip.KeepaliveIdleOption(period / 2)))
	c.endpoint.SetSockOpt(new(tcpip.KeepaliveIntervalOption(period / 8)))
	c.endpoint.SetSockOptInt(tcpip.KeepaliveCountOption, unlimitedRetries)
	// Restarts the timer, which was set with the default period.
	c.endpoint.SocketOptions().SetKeepAlive(true)
}

// isDead tells whether the peer will have been silent for two periods by the next poll. One that is
// alive answers keepalive probes, window probes or retransmissions, whichever are being sent.
func (c *tailnetConn) isDead(now time.Time, keepalive time.Duration) bool {
	select {
	case <-c.closed:
		return false
	default:
	}
	sincePoll := now.Sub(c.polledAt)
	c.polledAt = now
	if segments := c.endpoint.Stats().(*tcp.Stats).SegmentsReceived.Value(); segments != c.segments || c.lastReceivedAt.IsZero() {
		c.segments, c.lastReceivedAt = segments, now
		return false
	}
	return now.Sub(c.lastReceivedAt)+min(sincePoll, keepalive/8) >= 2*keepalive
}

// roundTrip is as the handshake found it, or a long one if it did not.
func (c *tailnetConn) roundTrip() time.Duration {
	var info tcpip.TCPInfoOption
	if c.endpoint.GetSockOpt(&info) != nil || info.RTT <= 0 {
		return time.Second
	}
	return info.RTT
}

// extendSlowStart keeps slow start going on a short path, unless a packet is lost. netstack would end it by
// a rise in the round trip, but measures that in whole milliseconds, and so ends it after a few packets.
func (c *tailnetConn) extendSlowStart(roundTrip time.Duration) {
	if roundTrip <= shortPathRoundTrip {
		setSlowStartLimit(c.endpoint, shortPathPackets) // a failure costs only speed
	}
}

func (c *tailnetConn) setReceiveBuffer(size int64) {
	c.endpoint.SocketOptions().SetReceiveBufferSize(size, true)
}

func (c *tailnetConn) setSendBuffer(size int64) {
	c.endpoint.SocketOptions().SetSendBufferSize(size, true)
}

// wake leaves one signal in a channel with a buffer.
func wake(signals chan<- struct{}) {
	select {
	case signals <- struct{}{}:
	default:
	}
}
