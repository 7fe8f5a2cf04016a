package main

import (
	"net/netip"
	"slices"
	"strings"

	"tailscale.com/tailcfg"
	"tailscale.com/types/ipproto"
	"tailscale.com/wgengine/filter"
)

// target is a host, and the destinations on it that the proxy asks about.
type target struct {
	Device deviceID `json:"device"`
	// Addresses are those of a Tailscale Service. The default is the device's own.
	Addresses    []netip.Addr  `json:"addresses"`
	Destinations []destination `json:"destinations"`
	// WithCapabilities is set if an allow list needs them.
	WithCapabilities bool `json:"withCapabilities"`
}

type destination struct {
	Prefix netip.Prefix `json:"prefix"` // a router's; the default is the target's addresses
	UDP    bool         `json:"udp"`
	Ports  [2]uint16    `json:"ports"`
}

// reach names each peer once, as 500 hosts can see the same 1,000.
type reach struct {
	Callers []caller  `json:"callers"`
	Targets []*admits `json:"targets"` // nil for a device that has no network map
}

// admits has positions in reach.Callers.
type admits struct {
	Destinations [][]int          `json:"destinations"`
	Capabilities map[int][]string `json:"capabilities"`
}

// whoReaches finds the peers that each device's packet filter admits. If from is not empty, only those peers count.
func whoReaches(targets []target, from []string, find func(deviceID) *device) reach {
	result, positions := reach{Callers: []caller{}, Targets: make([]*admits, len(targets))}, map[netip.Addr]int{}
	for i, t := range targets {
		d := find(t.Device)
		if d == nil {
			continue
		}
		netMap := d.backend.NetMapWithPeers()
		if netMap == nil {
			continue
		}
		if len(t.Addresses) == 0 {
			t.Addresses = addressesOf(netMap.SelfNode)
		}
		rules := make([][]filter.Match, len(t.Destinations))
		found := &admits{Destinations: make([][]int, len(rules)), Capabilities: map[int][]string{}}
		for j, to := range t.Destinations {
			found.Destinations[j] = []int{}
			rules[j] = slices.DeleteFunc(slices.Clone(netMap.PacketFilter), func(m filter.Match) bool { return !to.isIn(m, t.Addresses) })
		}
		for _, node := range netMap.Peers {
			if node.Addresses().Len() == 0 || node.Expired() {
				continue
			}
			address := node.Addresses().At(0).Addr()
			position, isKnown := positions[address]
			var who caller
			if isKnown {
				who = result.Callers[position]
			} else {
				who = callerOf(node, netMap.UserProfiles[node.User()])
			}
			if len(from) > 0 && !slices.ContainsFunc(from, who.isCalled) {
				continue
			}
			for j := range rules {
				if !slices.ContainsFunc(rules[j], func(m filter.Match) bool { return isSource(m, node) }) {
					continue
				} else if !isKnown {
					position, isKnown = len(result.Callers), true
					positions[address], result.Callers = position, append(result.Callers, who)
				}
				found.Destinations[j] = append(found.Destinations[j], position)
			}
			if isKnown && t.WithCapabilities && len(t.Addresses) > 0 {
				for name := range d.backend.PeerCapsForIP(address, t.Addresses[0]) {
					found.Capabilities[position] = append(found.Capabilities[position], string(name))
				}
			}
		}
		result.Targets[i] = found
	}
	return result
}

func callerOf(node tailcfg.NodeView, user tailcfg.UserProfileView) caller {
	who := caller{Device: strings.TrimSuffix(node.Name(), "."), Tags: node.Tags().AsSlice(), Addresses: addressesOf(node)}
	if user.Valid() {
		who.Login = user.LoginName()
	}
	return who
}

// isCalled takes a login, a tag, a device's name or an address. A tagged device has no user.
func (c caller) isCalled(name string) bool {
	if address, err := netip.ParseAddr(name); err == nil {
		return slices.Contains(c.Addresses, address)
	}
	is := func(own string) bool { return strings.EqualFold(own, name) }
	short, _, _ := strings.Cut(c.Device, ".")
	return is(short) || is(c.Device) || slices.ContainsFunc(c.Tags, is) || len(c.Tags) == 0 && (is(c.Login) || is(c.Login+"@"))
}

// isIn reports whether a rule opens some part of the destination.
func (to destination) isIn(rule filter.Match, own []netip.Addr) bool {
	protocol := ipproto.TCP
	if to.UDP {
		protocol = ipproto.UDP
	}
	isAnyProtocol := to.Prefix.IsValid()
	return (isAnyProtocol || rule.IPProto.ContainsFunc(func(p ipproto.Proto) bool { return p == protocol })) &&
		slices.ContainsFunc(rule.Dsts, func(open filter.NetPortRange) bool {
			isThere := slices.ContainsFunc(own, open.Net.Contains)
			if to.Prefix.Bits() == 0 {
				isThere = open.Net.Contains(publicAddress)
			} else if to.Prefix.IsValid() {
				isThere = open.Net.Overlaps(to.Prefix)
			}
			return isThere && open.Ports.First <= to.Ports[1] && to.Ports[0] <= open.Ports.Last
		})
}

// publicAddress stands for the internet, which an exit node opens. It is never dialled.
var publicAddress = netip.AddrFrom4([4]byte{1, 1, 1, 1})

func isSource(rule filter.Match, node tailcfg.NodeView) bool {
	return slices.ContainsFunc(rule.SrcCaps, node.HasCap) || node.Addresses().ContainsFunc(func(own netip.Prefix) bool {
		return rule.SrcsContains != nil && rule.SrcsContains(own.Addr())
	})
}
