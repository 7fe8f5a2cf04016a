package main

import (
	"fmt"
	"net/netip"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// firstExtraID keeps the fake peers' ids separate from those of real nodes.
const firstExtraID = 1 << 16

// extraPeers generates the fake devices of a large tailnet. Each looks like a laptop, with keys, four
// endpoints and a Hostinfo, but no client runs it.
func (t *tailnet) extraPeers() []*tailcfg.Node {
	for number := len(t.extras); number < t.settings.ExtraPeers; number++ {
		name := fmt.Sprintf("extra-%d", number)
		v4 := netip.AddrFrom4([4]byte{100, 65, byte(number >> 8), byte(number)})
		addresses := []netip.Prefix{netip.PrefixFrom(v4, 32), netip.PrefixFrom(tsaddr.Tailscale4To6(v4), 128)}
		peer := &tailcfg.Node{
			ID: tailcfg.NodeID(firstExtraID + number), StableID: tailcfg.StableNodeID(name), Name: name + "." + domain + ".",
			User: labUser.ID, Cap: tailcfg.CurrentCapabilityVersion, Online: new(true), MachineAuthorized: true, HomeDERP: 900,
			Machine: key.NewMachine().Public(), Key: key.NewNode().Public(), DiscoKey: key.NewDisco().Public(),
			Addresses: addresses, AllowedIPs: addresses,
			Hostinfo: (&tailcfg.Hostinfo{Hostname: name, OS: "linux", Services: []tailcfg.Service{
				{Proto: tailcfg.PeerAPI4, Port: 40000}, {Proto: tailcfg.PeerAPI6, Port: 40000}, {Proto: tailcfg.PeerAPIDNS, Port: 1},
			}}).View(),
		}
		for last := range byte(4) {
			peer.Endpoints = append(peer.Endpoints, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 1, byte(number), last + 1}), 41641))
		}
		t.extras = append(t.extras, peer)
	}
	return t.extras[:t.settings.ExtraPeers]
}
