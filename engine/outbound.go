package main

import (
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// minFlattenedBytes is the data from which a pooled copy is cheaper than garbage.
const minFlattenedBytes = 8 << 10

// outbound takes the place of netstack's nftables, which is the only public hook on the packets that it sends.
type outbound struct {
	link stack.LinkEndpoint
	acks delayedAcks
}

func newOutbound(s *stack.Stack) *outbound {
	out := &outbound{link: s.GetLinkEndpointByName(s.FindNICNameFromID(netstackInterface))}
	out.acks.send = out.send
	s.SetNFTables(out)
	s.SetNFTablesConfigured(true)
	return out
}

// CheckPostrouting reports whether netstack is to send a packet itself.
func (out *outbound) CheckPostrouting(p *stack.PacketBuffer, _ *stack.Route, _ stack.AddressFamily) bool {
	if p.TransportProtocolNumber != header.TCPProtocolNumber {
		return true
	} else if out.acks.hold(p) {
		return false
	} else if p.GSOOptions.Type == stack.GSONone || p.Data().Size() < minFlattenedBytes {
		return true
	}
	out.send(flatten(p))
	return false
}

// send takes the packet. It fails only once the device has stopped.
func (out *outbound) send(p *stack.PacketBuffer) {
	var list stack.PacketBufferList
	list.PushBack(p)
	out.link.WritePackets(list)
	list.DecRef()
}

// flatten returns a copy whose data counts as part of the TCP header. tsnet copies that straight to WireGuard, but makes
// garbage of other data first. Tailscale v1.106 no longer does.
func flatten(p *stack.PacketBuffer) *stack.PacketBuffer {
	flat := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithView(p.ToView())})
	flat.NetworkProtocolNumber, flat.GSOOptions = p.NetworkProtocolNumber, p.GSOOptions
	flat.NetworkHeader().Consume(len(p.NetworkHeader().Slice()))
	flat.TransportHeader().Consume(flat.Data().Size())
	return flat
}

func (*outbound) CheckPrerouting(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*outbound) CheckInput(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool { return true }
func (*outbound) CheckForward(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*outbound) CheckOutput(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*outbound) CheckIngress(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
func (*outbound) CheckEgress(*stack.PacketBuffer, *stack.Route, stack.AddressFamily) bool {
	return true
}
