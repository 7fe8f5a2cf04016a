package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"tailscale.com/net/packet"
)

// An echo message has a type, a code and a checksum, then an id, a sequence number and data.
const (
	echoID = 4
	// queuedPings is how many requests of one session may wait for its socket.
	queuedPings = 16
)

// routePing passes an echo request to the address behind a router. The requests with one id are a session, like the
// datagrams of one UDP port. Its socket is an ICMP socket, which needs no privilege.
func (d *device) routePing(p *packet.Parsed) {
	message := p.Transport()
	if p.IPVersion == 4 && header.IPv4(p.Buffer()).More() || len(message) < header.ICMPv4MinimumSize || !d.admit(0) {
		return
	}
	id := binary.BigEndian.Uint16(message[echoID:])
	key := flow{netip.AddrPortFrom(p.Src.Addr(), id), netip.AddrPortFrom(p.Dst.Addr(), 0)}
	session, exists := d.pings.LoadOrStore(key, make(chan []byte, queuedPings))
	select {
	case session <- bytes.Clone(message):
	default:
	}
	if !exists {
		go func() {
			defer d.pings.Delete(key)
			if d.acceptsConnections() {
				d.relayPings(key, session, echoReplyHeader(key))
			}
		}()
	}
}

func echoReplyHeader(f flow) packet.Header {
	if f.peer.Addr().Is4() {
		return &packet.ICMP4Header{IP4Header: packet.IP4Header{Src: f.own.Addr(), Dst: f.peer.Addr()}, Type: packet.ICMP4EchoReply}
	}
	return &packet.ICMP6Header{IP6Header: packet.IP6Header{Src: f.own.Addr(), Dst: f.peer.Addr()}, Type: packet.ICMP6EchoReply}
}

func (d *device) relayPings(f flow, requests <-chan []byte, replyHeader packet.Header) {
	c := d.reportClient(connectionEvent{Protocol: "UDP", Client: f.peer, Dialed: f.own, Routed: true, Ping: true})
	defer c.finish(nil)
	descriptor := c.awaitSocket()
	if descriptor == noSocket {
		return
	}
	// With 4via6, the target has another address family than the client.
	requestType := byte(packet.ICMP4EchoRequest)
	if family, _ := unix.GetsockoptInt(descriptor, unix.SOL_SOCKET, unix.SO_DOMAIN); family == unix.AF_INET6 {
		requestType = byte(packet.ICMP6EchoRequest)
	}
	socket := os.NewFile(uintptr(descriptor), "ping")
	context.AfterFunc(c.ctx, func() { socket.Close() })
	go func() {
		for reply := make([]byte, header.IPv6MinimumMTU); ; {
			// Any other error reports an ICMP error, and the client gets no answer.
			if length, err := socket.Read(reply); errors.Is(err, os.ErrClosed) {
				return
			} else if length >= header.ICMPv4MinimumSize {
				binary.BigEndian.PutUint16(reply[echoID:], f.peer.Port()) // the kernel has used its own
				d.server.Sys().Tun.Get().InjectOutbound(packet.Generate(replyHeader, reply[echoID:length]))
				c.count(&c.sent, length)
			}
		}
	}()
	for {
		select {
		case request := <-requests:
			request[0] = requestType
			written, _ := socket.Write(request)
			c.count(&c.received, written)
		case <-c.ctx.Done():
			return
		}
	}
}
