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

var errPeerLost = errors.New("the peer reset the connection or stopped answering")

// tailnetConn is the tailnet's side of a TCP connection.
type tailnetConn struct {
	endpoint           tcpip.Endpoint
	events             *waiter.Queue
	readable, writable chan struct{}
	// closed is closed when netstack has no more to send or receive.
	closed          chan struct{}
	sentFIN, gotFIN atomic.Bool
	isDismissed     atomic.Bool
	parkedReader
	download *download

	// Only readChunk uses readBuffer, only Write uses pending, and only isDead uses the other fields.
	readBuffer     tcpip.SliceWriter
	pending        bytes.Reader
	segments       uint64
	lastReceivedAt time.Time
	polledAt       time.Time
}

func newTailnetConn(endpoint tcpip.Endpoint, events *waiter.Queue, all *downloads) *tailnetConn {
	c := &tailnetConn{
		endpoint: endpoint, events: events,
		readable: make(chan struct{}, 1), writable: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	c.download = newDownload(endpoint, all, c.measureRoundTrip())
	return c
}

func (c *tailnetConn) state() tcp.EndpointState {
	return tcp.EndpointState(c.endpoint.State())
}

// watch must be called before any read or write. It calls onFailure if the connection breaks, even while
// nothing is reading it, such as after a half-close.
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
			c.resume()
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
			if c.isDismissed.Swap(false) {
				return errIdle
			}
			<-c.readable
		default:
			// netstack reports a reset only once, possibly to Write. Later reads see a normal EOF.
			if c.gotFIN.Load() || c.state() != tcp.StateError {
				return io.EOF
			}
			return errPeerLost
		}
	}
}

func (c *tailnetConn) dismiss() {
	if !c.isParked() {
		c.isDismissed.Store(true)
		wake(c.readable)
	}
}

func (c *tailnetConn) whenReadable(read func()) {
	c.park(read)
	select {
	case <-c.readable: // since the last read
		c.resume()
	default:
	}
}

func (c *tailnetConn) Write(data []byte) (written int, failure error) {
	c.download.count(len(data))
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

func (c *tailnetConn) closeRead() {
	c.endpoint.Shutdown(tcpip.ShutdownRead)
	wake(c.readable)
	c.resume()
}

func (c *tailnetConn) closeWrite() {
	c.sentFIN.Store(true)
	c.endpoint.Shutdown(tcpip.ShutdownWrite)
}

// isDelivered may be called only after the last write.
func (c *tailnetConn) isDelivered() bool {
	switch c.state() {
	case tcp.StateFinWait1, tcp.StateClosing, tcp.StateLastAck:
		return false
	case tcp.StateEstablished, tcp.StateCloseWait:
		// netstack does not expose the size of its send queue. But a send buffer of one byte is writable
		// only if the queue is empty.
		c.setSendBuffer(1)
		return c.endpoint.Readiness(waiter.WritableEvents)&waiter.WritableEvents != 0
	default:
		return true
	}
}

func (c *tailnetConn) reset() {
	c.endpoint.Abort()
}

// keepAlive starts probing a silent peer after half a period, so that an outage of one period never looks
// like two periods of silence. The probes never end the connection; isDead decides that.
func (c *tailnetConn) keepAlive(period time.Duration) {
	c.endpoint.SetSockOpt(new(tcpip.KeepaliveIdleOption(period / 2)))
	c.endpoint.SetSockOpt(new(tcpip.KeepaliveIntervalOption(period / 8)))
	c.endpoint.SetSockOptInt(tcpip.KeepaliveCountOption, unlimitedRetries)
	// Restarts the timer, which was set with the default period.
	c.endpoint.SocketOptions().SetKeepAlive(true)
}

// isDead reports whether the peer will have been silent for two keepalive periods by the next poll. A live
// peer is never silent: it answers keepalive probes, window probes or retransmissions.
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

// measureRoundTrip returns the round-trip time that the handshake measured, or a long one if it is unknown.
func (c *tailnetConn) measureRoundTrip() time.Duration {
	var info tcpip.TCPInfoOption
	if c.endpoint.GetSockOpt(&info) != nil || info.RTT <= 0 {
		return time.Second
	}
	return info.RTT
}

func (c *tailnetConn) setReceiveBuffer(size int64) {
	c.endpoint.SocketOptions().SetReceiveBufferSize(size, true)
}

func (c *tailnetConn) setSendBuffer(size int64) {
	c.endpoint.SocketOptions().SetSendBufferSize(size, true)
}

// wake sends a signal on a buffered channel, unless one is already waiting there.
func wake(signals chan<- struct{}) {
	select {
	case signals <- struct{}{}:
	default:
	}
}
