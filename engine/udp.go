package main

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/waiter"
	"tailscale.com/types/ipproto"
	"tailscale.com/types/nettype"
)

// datagramBurst is how many datagrams one session may forward before the poller serves the next session.
const datagramBurst = 16

type datagramBuffer [64 << 10]byte

var datagramBuffers = sync.Pool{New: func() any { return new(datagramBuffer) }}

// acceptUDP is called for the first datagram from each client address and port.
func (d *device) acceptUDP(client, dialed netip.AddrPort) (handler func(nettype.ConnPacketConn), intercept bool) {
	isRouted, isOpen := d.lookUp(ipproto.UDP, dialed)
	if !isOpen || !d.admit(0) {
		return nil, true
	}
	return func(flow nettype.ConnPacketConn) {
		// This check may wait for a lock, so it cannot run above, in the goroutine that delivers packets.
		if d.acceptsConnections() {
			relayUDP(d.reportClient(connectionEvent{Protocol: "UDP", Client: client, Dialed: dialed, Routed: isRouted}), flow)
		} else {
			flow.Close()
		}
	}, true
}

// session forwards between a UDP flow and a socket. It has no goroutine and no buffer of its own, because
// every one-shot client leaves an idle session behind. A datagram that cannot be sent is dropped.
type session struct {
	*connection
	endpoint tcpip.Endpoint
	arrivals waiter.Entry

	mu     sync.Mutex
	socket int // noSocket once it is closed
}

// relayUDP returns once the session is set up. The session lasts until it is cancelled.
func relayUDP(c *connection, flow net.Conn) {
	endpoint, events, err := endpointOf(flow)
	s := &session{connection: c, endpoint: endpoint, socket: c.awaitSocket()}
	if err == nil && s.socket != noSocket {
		err = c.table.poller.add(s.socket, s.fromSocket)
	}
	if err != nil || s.socket == noSocket {
		flow.Close()
		s.closeSocket()
		c.finish(err)
		return
	}
	s.arrivals = waiter.NewFunctionEntry(waiter.ReadableEvents|waiter.EventErr, s.fromTailnet)
	events.EventRegister(&s.arrivals)
	s.fromTailnet(0)
	context.AfterFunc(c.ctx, func() {
		events.EventUnregister(&s.arrivals)
		endpoint.Close()
		s.closeSocket()
		c.finish(nil)
	})
}

func (s *session) closeSocket() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.socket != noSocket {
		s.table.poller.remove(s.socket)
		unix.Close(s.socket)
		s.socket = noSocket
	}
}

// fromTailnet runs in the goroutine that delivers the device's packets, so it must not block.
func (s *session) fromTailnet(waiter.EventMask) {
	buffer := datagramBuffers.Get().(*datagramBuffer)
	defer datagramBuffers.Put(buffer)
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.socket != noSocket {
		result, err := s.endpoint.Read(new(tcpip.SliceWriter(buffer[:])), tcpip.ReadOptions{})
		if _, isEmpty := err.(*tcpip.ErrWouldBlock); isEmpty {
			return
		} else if err != nil {
			s.cancel()
			return
		}
		switch written, err := unix.Write(s.socket, buffer[:result.Count]); err {
		case nil:
			s.count(&s.received, written)
		case unix.EAGAIN, unix.ENOBUFS, unix.EMSGSIZE:
		default:
			s.cancel() // the next datagram starts a new session, which may get another backend
			return
		}
	}
}

func (s *session) fromSocket() {
	buffer := datagramBuffers.Get().(*datagramBuffer)
	defer datagramBuffers.Put(buffer)
	for range datagramBurst {
		s.mu.Lock()
		length, err := unix.Read(s.socket, buffer[:])
		s.mu.Unlock()
		if err != nil {
			if err != unix.EAGAIN {
				s.cancel()
			}
			return
		}
		if written, err := s.endpoint.Write(bytes.NewReader(buffer[:length]), tcpip.WriteOptions{}); err == nil {
			s.count(&s.sent, int(written))
		}
	}
}
