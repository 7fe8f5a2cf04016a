package main

import (
	"slices"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// netstack acknowledges each request at once, and so sends two packets where the kernel sends one (RFC 9293, 3.8.6.3).
// So the acknowledgement of a short segment waits a moment for the reply, which then replaces it.

const (
	// maxAckDelay is far below Linux's 40 ms, as a peer with Nagle's algorithm may wait for that long.
	maxAckDelay = 4 * time.Millisecond
	// shortSegmentBytes keeps the acknowledgements of an upload from being delayed.
	shortSegmentBytes = 1000
)

// delayedAcks takes the place of netstack's nftables, which is the only public hook on the packets that it sends.
type delayedAcks struct {
	send    func(packet []byte)
	mu      sync.Mutex
	waiting map[flow]delayedAck
}

type delayedAck struct {
	number uint32
	packet []byte // nil until netstack has sent it
}

// expect is called before netstack gets a segment. Only every second one can be delayed.
func (d *delayedAcks) expect(s segment) {
	length := uint32(len(s.tcp.Payload()))
	if s.tcp.Flags().Contains(header.TCPFlagFin) {
		length++
	}
	if length == 0 || length > shortSegmentBytes {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.waiting == nil {
		d.waiting = map[flow]delayedAck{}
		time.AfterFunc(maxAckDelay, d.flush)
	}
	if _, isWaiting := d.waiting[s.flow()]; !isWaiting {
		d.waiting[s.flow()] = delayedAck{number: s.tcp.SequenceNumber() + length}
	}
}

// CheckPostrouting reports whether netstack may send a packet now.
func (d *delayedAcks) CheckPostrouting(p *stack.PacketBuffer, _ *stack.Route, _ stack.AddressFamily) bool {
	tcp := header.TCP(p.TransportHeader().Slice())
	if p.TransportProtocolNumber != header.TCPProtocolNumber || len(tcp) < header.TCPMinimumSize {
		return true
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.waiting) == 0 {
		return true
	}
	peer, own := p.Network().DestinationAddress(), p.Network().SourceAddress()
	f := flow{addressOf(peer, tcp.DestinationPort()), addressOf(own, tcp.SourcePort())}
	ack, isExpected := d.waiting[f]
	isBare := tcp.Flags() == header.TCPFlagAck && p.Data().Size() == 0 && sackOption(tcp.Options()) == nil
	if !isExpected || !isBare || ack.packet != nil || ack.number != tcp.AckNumber() {
		delete(d.waiting, f)
		return true
	}
	d.waiting[f] = delayedAck{ack.number, slices.Concat(p.NetworkHeader().Slice(), tcp)}
	return false
}

func (d *delayedAcks) flush() {
	d.mu.Lock()
	due := d.waiting
	d.waiting = nil
	d.mu.Unlock()
	for _, ack := range due {
		if s, isSent := parseSegment(ack.packet); isSent {
			// netstack leaves the checksum to its link.
			s.tcp.SetChecksum(0)
			s.tcp.SetChecksum(s.checksum())
			d.send(ack.packet)
		}
	}
}

func (*delayedAcks) CheckPrerouting(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*delayedAcks) CheckInput(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*delayedAcks) CheckForward(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*delayedAcks) CheckOutput(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*delayedAcks) CheckIngress(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*delayedAcks) CheckEgress(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
