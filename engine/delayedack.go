package main

import (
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

type delayedAcks struct {
	send    func(*stack.PacketBuffer)
	mu      sync.Mutex
	waiting map[flow]delayedAck
}

type delayedAck struct {
	number uint32
	packet *stack.PacketBuffer // nil until netstack has sent it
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

// hold reports whether it has kept a segment that netstack is about to send.
func (d *delayedAcks) hold(p *stack.PacketBuffer) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.waiting) == 0 {
		return false
	}
	ip, tcp := p.Network(), header.TCP(p.TransportHeader().Slice())
	f := flow{addressOf(ip.DestinationAddress(), tcp.DestinationPort()), addressOf(ip.SourceAddress(), tcp.SourcePort())}
	ack, isExpected := d.waiting[f]
	isBare := tcp.Flags() == header.TCPFlagAck && p.Data().Size() == 0 && sackOption(tcp.Options()) == nil
	if isExpected && isBare && ack.packet == nil && ack.number == tcp.AckNumber() {
		d.waiting[f] = delayedAck{ack.number, p.IncRef()}
		return true
	}
	if delete(d.waiting, f); ack.packet != nil {
		ack.packet.DecRef()
	}
	return false
}

func (d *delayedAcks) flush() {
	d.mu.Lock()
	due := d.waiting
	d.waiting = nil
	d.mu.Unlock()
	for _, ack := range due {
		if ack.packet != nil {
			d.send(ack.packet)
		}
	}
}
