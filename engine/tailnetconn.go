package main

import (
	"fmt"
	"net"
	"reflect"
	"time"
	"unsafe"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

// keepaliveProbes go unanswered, over one more keepalive period, before a client counts as dead.
const keepaliveProbes = 4

// tailnetConn is a netstack connection with the controls that a kernel socket has.
type tailnetConn struct {
	*gonet.TCPConn
	endpoint tcpip.Endpoint
	events   *waiter.Queue
}

func newTailnetConn(conn net.Conn) (tailnetConn, error) {
	if c, ok := conn.(*gonet.TCPConn); ok {
		endpoint, hasEndpoint := privateField[tcpip.Endpoint](c, "ep")
		events, hasEvents := privateField[*waiter.Queue](c, "wq")
		if hasEndpoint && hasEvents {
			return tailnetConn{c, endpoint, events}, nil
		}
	}
	return tailnetConn{}, fmt.Errorf("no netstack endpoint in a %T", conn)
}

// privateField needs unsafe because gonet has no way to reset a connection or
// to tune its keepalive and buffers. The field's type is checked, and a test fails if an
// upgrade moves it.
func privateField[T any](conn *gonet.TCPConn, name string) (value T, ok bool) {
	field := reflect.ValueOf(conn).Elem().FieldByName(name)
	if !field.IsValid() || field.Type() != reflect.TypeFor[T]() {
		return value, false
	}
	return *(*T)(unsafe.Pointer(field.UnsafeAddr())), true
}

func (c tailnetConn) reset() {
	c.endpoint.Abort()
}

func (c tailnetConn) keepAlive(period time.Duration) {
	c.endpoint.SetSockOpt(new(tcpip.KeepaliveIdleOption(period)))
	c.endpoint.SetSockOpt(new(tcpip.KeepaliveIntervalOption(period / keepaliveProbes)))
	c.endpoint.SetSockOptInt(tcpip.KeepaliveCountOption, keepaliveProbes)
	// Restarts the timer, which was set with the default period.
	c.endpoint.SocketOptions().SetKeepAlive(true)
}

// roundTrip is as the handshake found it, or a long one if it did not.
func (c tailnetConn) roundTrip() time.Duration {
	var info tcpip.TCPInfoOption
	if c.endpoint.GetSockOpt(&info) != nil || info.RTT <= 0 {
		return time.Second
	}
	return info.RTT
}

func (c tailnetConn) setReceiveBuffer(size int64) {
	c.endpoint.SocketOptions().SetReceiveBufferSize(size, true)
}

func (c tailnetConn) setSendBuffer(size int64) {
	c.endpoint.SocketOptions().SetSendBufferSize(size, true)
}

// finished reports whether the client's FIN has arrived.
func (c tailnetConn) finished() bool {
	switch tcp.EndpointState(c.endpoint.State()) {
	case tcp.StateCloseWait, tcp.StateClosing, tcp.StateLastAck, tcp.StateTimeWait, tcp.StateClose:
		return true
	default:
		return false
	}
}

// onFailure calls f when the connection breaks, even if nothing is reading it,
// as after a half-close.
func (c tailnetConn) onFailure(f func()) (unregister func()) {
	entry := waiter.NewFunctionEntry(waiter.EventErr, func(waiter.EventMask) {
		// netstack holds the endpoint's lock here.
		go func() {
			if tcp.EndpointState(c.endpoint.State()) == tcp.StateError {
				f()
			}
		}()
	})
	c.events.EventRegister(&entry)
	return func() { c.events.EventUnregister(&entry) }
}
