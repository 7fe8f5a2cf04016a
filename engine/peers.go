package main

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	wireguard "github.com/tailscale/wireguard-go/device"
	"go4.org/mem"
	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// activePeriod is how long Tailscale counts a peer as active after its last packet.
const activePeriod = 45 * time.Second

// activePeers reads only the peers that have a WireGuard session, so a large tailnet does not slow it down.
func (d *device) activePeers() (active peers, err error) {
	var sessions []key.NodePublic
	// This removes nothing. WireGuard has no other way to list its peers.
	d.wireguard.RemoveMatchingPeers(func(peer wireguard.NoisePublicKey) (remove bool) {
		sessions = append(sessions, key.NodePublicFromRaw32(mem.B(peer[:])))
		return false
	})
	for _, peer := range sessions {
		path, err := pathTo(d.server, peer)
		if err != nil {
			return active, err
		}
		if time.Since(path.lastSent) >= activePeriod || !path.address.IsValid() {
			continue
		}
		active.Addresses = append(active.Addresses, path.address)
		if path.isDirect {
			active.Direct++
		} else {
			active.Relayed++
		}
	}
	return active, nil
}

func (d *device) eachPeer(visit func(tailcfg.NodeView)) {
	d.backend.NodeBackend().AppendMatchingPeers(nil, func(node tailcfg.NodeView) bool {
		visit(node)
		return false
	})
}

func (d *device) countPeers() (count int64) {
	d.eachPeer(func(tailcfg.NodeView) { count++ })
	return count
}

// onTailnet reports whether the address belongs to a peer, to an accepted subnet route or to the exit node.
func (d *device) onTailnet(address netip.Addr) bool {
	found, isRouted := d.backend.PeerForIP(address)
	isNoPeer := found.Route.Bits() == 0 && (tsaddr.CGNATRange().Contains(address) || tsaddr.TailscaleULARange().Contains(address))
	return isRouted && !found.IsSelf && !isNoPeer
}

// servicePrefix marks a name that no device can answer to.
const servicePrefix = "svc:"

// resolve looks up names among the peers and Tailscale Services only, and omits the names that it does not find. Devices that are
// shared from another tailnet have no short name.
func (d *device) resolve(names []string) map[string]peer {
	found, wanted := map[string]peer{}, map[string]bool{}
	for _, name := range names {
		if address, err := netip.ParseAddr(name); err == nil && d.onTailnet(address) {
			found[name] = peer{Address: address}
		} else {
			wanted[name] = true
		}
	}
	netMap := d.backend.NetMapNoPeers()
	if netMap == nil {
		return found
	}
	suffix := "." + strings.ToLower(netMap.MagicDNSSuffix())
	// A Service is only a DNS record. Its address stays when it moves to another device.
	for _, record := range slices.Backward(netMap.DNS.ExtraRecords) {
		full := strings.ToLower(strings.TrimSuffix(record.Name, "."))
		short := strings.TrimSuffix(full, suffix)
		for _, name := range []string{full, short, servicePrefix + full, servicePrefix + short} {
			if address, err := netip.ParseAddr(record.Value); wanted[name] && err == nil && d.onTailnet(address) {
				found[name] = peer{Address: address, DNSName: full}
			}
		}
	}
	d.eachPeer(func(node tailcfg.NodeView) {
		full := strings.ToLower(strings.TrimSuffix(node.Name(), "."))
		for _, name := range []string{full, strings.TrimSuffix(full, suffix)} {
			if wanted[name] && node.Addresses().Len() > 0 {
				found[name] = peer{Address: node.Addresses().At(0).Addr(), DNSName: full}
			}
		}
	})
	return found
}

// canVerifyPeers is false if Tailnet Lock is on and the device does not have the signing keys. Tailscale
// would then accept every peer, signed or not.
func (d *device) canVerifyPeers() bool {
	if netMap := d.backend.NetMapNoPeers(); netMap == nil || !netMap.TKAEnabled {
		d.hasLockAuthority.Store(false)
		return netMap != nil
	}
	if !d.hasLockAuthority.Load() {
		d.hasLockAuthority.Store(d.backend.TailnetLockStatus().Enabled) // cached, because this call reads every peer
	}
	return d.hasLockAuthority.Load()
}
