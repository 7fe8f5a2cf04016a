package main

import (
	"fmt"
	"math"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"tailscale.com/net/packet"
	"tailscale.com/net/tstun"
	"tailscale.com/wgengine/filter"
	"tailscale.com/wgengine/netstack/gro"
)

const (
	maxRetransmitTimeout = 3 * time.Second
	// unlimitedRetries stops netstack from giving up on a peer. tailnetConn.isDead decides that.
	unlimitedRetries = math.MaxInt32
)

// tuneTCP changes the settings with which netstack's TCP does worse than the kernel's. RACK stays off: with it, a
// download all but stops after a burst of losses.
func tuneTCP(s *stack.Stack, keepalive time.Duration) error {
	for _, option := range []tcpip.SettableTransportProtocolOption{
		// Behind a forwarder, netstack drops the SYN of a client that reuses a port in TIME-WAIT.
		new(tcpip.TCPTimeWaitTimeoutOption(0)),
		// Zero-window probes double the retransmit timeout, and netstack never resets it.
		new(tcpip.TCPMaxRTOOption(max(min(maxRetransmitTimeout, keepalive/2), tcp.MinRTO))),
		new(tcpip.TCPMaxRetriesOption(unlimitedRetries)),
	} {
		if err := s.SetTransportProtocolOption(tcp.ProtocolNumber, option); err != nil {
			return fmt.Errorf("setting netstack's %T: %v", option, err)
		}
	}
	return nil
}

// allowSpoofing lets netstack answer from addresses that are not on its interface.
func (d *device) allowSpoofing() {
	d.spoofing.Do(func() {
		if err := d.stack.SetSpoofing(netstackInterface, true); err != nil {
			d.report(status{Phase: phaseFailed, Message: fmt.Sprint("netstack cannot answer from other addresses: ", err)})
		}
	})
}

// deliverDropped passes packets to netstack that tsnet would drop: some for Services, and the IPv6 fragments of UDP
// datagrams, where it verifies the first fragment's checksum as if that were a whole datagram. The access rules still
// apply: they run before this hook and check the port in the first fragment, which netstack needs to build the datagram.
func (d *device) deliverDropped() {
	tun := d.server.Sys().Tun.Get()
	deliver := tun.PostFilterPacketInboundFromWireGuard
	tun.PostFilterPacketInboundFromWireGuard = func(p *packet.Parsed, t *tstun.Wrapper, batch *gro.GRO) (filter.Response, *gro.GRO) {
		if reply := d.echoReplyOfService(p); reply != nil {
			t.InjectOutbound(reply)
			return filter.DropSilently, batch
		}
		if !(p.IPVersion == 6 && isUDPFragment(p.Buffer())) && !d.isDroppedForService(p) {
			return deliver(p, t, batch)
		}
		dropped := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(p.Buffer())})
		defer dropped.DecRef()
		if dropped.NetworkProtocolNumber = header.IPv4ProtocolNumber; p.IPVersion == 6 {
			dropped.NetworkProtocolNumber = header.IPv6ProtocolNumber
		}
		d.dispatcher.DeliverNetworkPacket(dropped.NetworkProtocolNumber, dropped)
		return filter.DropSilently, batch
	}
}

func isUDPFragment(ip header.IPv6) bool {
	return len(ip) >= header.IPv6MinimumSize+header.IPv6FragmentHeaderSize &&
		ip.NextHeader() == header.IPv6FragmentHeader &&
		header.IPv6Fragment(ip[header.IPv6MinimumSize:]).TransportProtocol() == header.UDPProtocolNumber
}
