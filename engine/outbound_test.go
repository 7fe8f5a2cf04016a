package main

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// sentPacket is a segment as netstack sends it, to the peer of tcpPacket.
func sentPacket(version int, fields header.TCPFields, options []byte, size int) *stack.PacketBuffer {
	s, _ := parseSegment(tcpPacket(version, fields, options, size))
	half := len(s.addresses) / 2
	copy(s.addresses, append(bytes.Clone(s.addresses[half:]), s.addresses[:half]...))
	p := stack.NewPacketBuffer(stack.PacketBufferOptions{ReserveHeaderBytes: 128, Payload: buffer.MakeWithData(s.tcp.Payload())})
	copy(p.TransportHeader().Push(int(s.tcp.DataOffset())), s.tcp)
	copy(p.NetworkHeader().Push(len(s.packet)-len(s.tcp)), s.packet)
	if p.NetworkProtocolNumber = header.IPv4ProtocolNumber; version == 6 {
		p.NetworkProtocolNumber = header.IPv6ProtocolNumber
	}
	return p
}

func TestAnAcknowledgementWaitsOnlyForTheReplyToAShortSegment(t *testing.T) {
	type answer struct {
		fields  header.TCPFields
		options []byte
		size    int
	}
	ack, sack := answer{fields: header.TCPFields{AckNum: 10}}, []byte{1, 1, header.TCPOptionSACK, 10, 0, 0, 0, 20, 0, 0, 0, 30}
	for name, c := range map[string]struct {
		request          int
		answers          []answer
		atOnce, atTheEnd int
	}{
		"no reply":        {10, []answer{ack}, 0, 1},
		"a reply":         {10, []answer{ack, {ack.fields, nil, 5}}, 1, 0},
		"a window update": {10, []answer{ack, ack}, 1, 0},
		"a gap before it": {11, []answer{ack}, 1, 0},
		"a gap after it":  {10, []answer{{ack.fields, sack, 0}}, 1, 0},
		"a FIN":           {10, []answer{{fields: header.TCPFields{AckNum: 10, Flags: header.TCPFlagFin}}}, 1, 0},
		"another flow":    {10, []answer{ack, {header.TCPFields{AckNum: 10, DstPort: 2}, nil, 5}}, 1, 1},
		"an upload":       {1200, []answer{{fields: header.TCPFields{AckNum: 1200}}}, 1, 0},
	} {
		for _, version := range []int{4, 6} {
			synctest.Test(t, func(t *testing.T) {
				atOnce, late := 0, make(chan *stack.PacketBuffer, 2)
				acks := delayedAcks{send: func(p *stack.PacketBuffer) { late <- p }}
				request, _ := parseSegment(tcpPacket(version, header.TCPFields{}, nil, c.request))
				acks.expect(request)
				for _, a := range c.answers {
					if !acks.hold(sentPacket(version, a.fields, a.options, a.size)) {
						atOnce++
					}
				}
				time.Sleep(maxAckDelay)
				if synctest.Wait(); atOnce != c.atOnce || len(late) != c.atTheEnd {
					t.Errorf("%s, IPv%d: %d sent at once and %d later", name, version, atOnce, len(late))
				}
			})
		}
	}
}

func TestAFlattenedPacketHasTheSameBytesAndNoData(t *testing.T) {
	for _, version := range []int{4, 6} {
		p := sentPacket(version, header.TCPFields{SeqNum: 7}, nil, 60000)
		flat := flatten(p)
		if !bytes.Equal(flat.ToView().AsSlice(), p.ToView().AsSlice()) || flat.Data().Size() > 0 {
			t.Errorf("IPv%d: the copy differs, or has %d bytes of data", version, flat.Data().Size())
		}
		if flat.Network().DestinationAddress() != p.Network().DestinationAddress() {
			t.Errorf("IPv%d: the link cannot tell where the copy goes", version)
		}
	}
}
