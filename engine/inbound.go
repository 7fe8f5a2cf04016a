package main

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"tailscale.com/net/packet"
	"tailscale.com/net/tstun"
	"tailscale.com/wgengine/filter"
	"tailscale.com/wgengine/netstack/gro"
)

// maxJoinedSize is the largest IP packet.
const maxJoinedSize = 1<<16 - 1

// inbound is a device's tun. WireGuard writes each batch of TCP segments to it, after the tailnet's access rules.
// tsnet would copy each segment twice on its way to netstack, and leave one copy as garbage.
type inbound struct {
	tun.Device
	device *device
}

// IsFakeTun tells Tailscale that the kernel gets no packets.
func (inbound) IsFakeTun() bool { return true }

func (in inbound) Write(packets [][]byte, offset int) (int, error) {
	if d := in.device; d.started.Load() {
		joinSegments(packets, offset, func(s segment) {
			d.downloads.hideReordering(s)
			d.outbound.acks.expect(s)
		}, d.deliver)
	}
	return len(packets), nil
}

// takePackets chooses the way of each packet that the tailnet's access rules have accepted.
func (d *device) takePackets() {
	wrapper := d.server.Sys().Tun.Get()
	d.outbound = newOutbound(d.stack)
	toTsnet := wrapper.PostFilterPacketInboundFromWireGuard
	wrapper.PostFilterPacketInboundFromWireGuard = func(p *packet.Parsed, t *tstun.Wrapper, batch *gro.GRO) (filter.Response, *gro.GRO) {
		if _, isSegment := parseSegment(p.Buffer()); isSegment {
			return filter.Accept, batch
		} else if reply := d.echoReplyOfService(p); reply != nil {
			t.InjectOutbound(reply)
		} else if p.IsEchoRequest() && d.serviceAt(p.Dst.Addr()) == nil && !d.isOwnAddress.Load()(p.Dst.Addr()) {
			d.routePing(p)
		} else if p.IPVersion == 6 && isUDPFragment(p.Buffer()) || d.isDroppedForService(p) {
			d.deliver(buffer.NewViewWithData(p.Buffer()))
		} else {
			return toTsnet(p, t, batch)
		}
		return filter.DropSilently, batch
	}
}

// deliver gives netstack an IP packet, and takes the view.
func (d *device) deliver(ip *buffer.View) {
	protocol := header.IPv4ProtocolNumber
	if header.IPVersion(ip.AsSlice()) == header.IPv6Version {
		protocol = header.IPv6ProtocolNumber
	}
	delivered := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithView(ip)})
	defer delivered.DecRef()
	delivered.NetworkProtocolNumber = protocol
	d.dispatcher.DeliverNetworkPacket(protocol, delivered)
}

// isUDPFragment finds the packets that tsnet drops because it verifies the first fragment's checksum as if that were a
// whole datagram. The access rules check the port in the first fragment, which netstack needs to build the datagram.
func isUDPFragment(ip header.IPv6) bool {
	return len(ip) >= header.IPv6MinimumSize+header.IPv6FragmentHeaderSize &&
		ip.NextHeader() == header.IPv6FragmentHeader &&
		header.IPv6Fragment(ip[header.IPv6MinimumSize:]).TransportProtocol() == header.UDPProtocolNumber
}

// segment is a TCP packet that is not a SYN or a fragment, and has no IP options.
type segment struct {
	packet []byte
	// addresses are the source and the destination.
	addresses []byte
	tcp       header.TCP
}

func parseSegment(ip []byte) (s segment, isSegment bool) {
	const plainIPv4 = header.IPv4Version<<4 | header.IPv4MinimumSize/4
	if len(ip) < header.IPv4MinimumSize+header.TCPMinimumSize {
		return s, false
	} else if v4 := header.IPv4(ip); ip[0] == plainIPv4 && v4.TransportProtocol() == header.TCPProtocolNumber {
		if v4.More() || v4.FragmentOffset() != 0 || int(v4.TotalLength()) != len(ip) {
			return s, false
		}
		s = segment{ip, ip[12:header.IPv4MinimumSize], ip[header.IPv4MinimumSize:]}
	} else if v6 := header.IPv6(ip); v6.IsValid(len(ip)) && v6.TransportProtocol() == header.TCPProtocolNumber {
		s = segment{ip, ip[8:header.IPv6MinimumSize], v6.Payload()}
	}
	isWhole := len(s.tcp) >= header.TCPMinimumSize && s.tcp.DataOffset() >= header.TCPMinimumSize && int(s.tcp.DataOffset()) <= len(s.tcp)
	return s, isWhole && !s.tcp.Flags().Contains(header.TCPFlagSyn)
}

func (s segment) flow() flow {
	peer, _ := netip.AddrFromSlice(s.addresses[:len(s.addresses)/2])
	own, _ := netip.AddrFromSlice(s.addresses[len(s.addresses)/2:])
	return flow{netip.AddrPortFrom(peer, s.tcp.SourcePort()), netip.AddrPortFrom(own, s.tcp.DestinationPort())}
}

// isIntact verifies the checksum, which netstack leaves to its link.
func (s segment) isIntact() bool {
	half := len(s.addresses) / 2
	pseudo := tun.PseudoHeaderChecksum(uint8(header.TCPProtocolNumber), s.addresses[:half], s.addresses[half:], uint16(len(s.tcp)))
	return ^tun.Checksum(s.tcp, pseudo) == 0
}

// follows reports whether s has the next data of last's flow, and nothing else that netstack would need to know.
func (s segment) follows(last segment) bool {
	const ports, acknowledgement, flags = 4, 8, 13
	return last.tcp.Flags() == header.TCPFlagAck && s.tcp.Flags()&^header.TCPFlagPsh == header.TCPFlagAck &&
		len(last.tcp.Payload()) > 0 && len(s.tcp.Payload()) > 0 &&
		s.tcp.SequenceNumber() == last.tcp.SequenceNumber()+uint32(len(last.tcp.Payload())) &&
		bytes.Equal(s.addresses, last.addresses) && bytes.Equal(s.tcp[:ports], last.tcp[:ports]) &&
		bytes.Equal(s.tcp[acknowledgement:flags], last.tcp[acknowledgement:flags]) &&
		s.tcp.WindowSize() == last.tcp.WindowSize() && bytes.Equal(s.tcp.Options(), last.tcp.Options())
}

// joinSegments delivers each run of a flow's data as one packet. inspect may change a segment's options.
func joinSegments(packets [][]byte, offset int, inspect func(segment), deliver func(*buffer.View)) {
	run, size := make([]segment, 0, 64), 0
	for _, ip := range packets {
		s, isSegment := parseSegment(ip[offset:])
		if !isSegment || !s.isIntact() {
			continue
		}
		inspect(s)
		if len(run) > 0 && (!s.follows(run[len(run)-1]) || size+len(s.tcp.Payload()) > maxJoinedSize) {
			deliver(join(run, size))
			run = run[:0]
		}
		if run = append(run, s); len(run) == 1 {
			size = len(s.packet)
		} else {
			size += len(s.tcp.Payload())
		}
	}
	if len(run) > 0 {
		deliver(join(run, size))
	}
}

func join(run []segment, size int) *buffer.View {
	first, view := run[0], buffer.NewView(size)
	view.Write(first.packet) // a view with enough room cannot fail
	if len(run) == 1 {
		return view
	}
	for _, s := range run[1:] {
		view.Write(s.tcp.Payload())
	}
	ip := view.AsSlice()
	headerSize := len(first.packet) - len(first.tcp)
	header.TCP(ip[headerSize:]).SetFlags(uint8(run[len(run)-1].tcp.Flags()))
	if headerSize == header.IPv4MinimumSize {
		header.IPv4(ip).SetTotalLength(uint16(size))
	} else {
		binary.BigEndian.PutUint16(ip[header.IPv6PayloadLenOffset:], uint16(size-headerSize))
	}
	return view
}
