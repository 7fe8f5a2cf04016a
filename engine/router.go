package main

import (
	"net/netip"
	"slices"

	"tailscale.com/ipn"
	"tailscale.com/net/tsaddr"
)

func (d *device) advertiseRoutes(routes []netip.Prefix) error {
	if slices.Equal(d.backend.Prefs().AdvertiseRoutes().AsSlice(), routes) {
		return nil
	}
	_, err := d.backend.EditPrefs(&ipn.MaskedPrefs{Prefs: ipn.Prefs{AdvertiseRoutes: routes}, AdvertiseRoutesSet: true})
	return err
}

// setRoutes advertises exactly these routes, and returns what the control server makes of them.
func (d *device) setRoutes(routes []netip.Prefix) (routing, error) {
	if err := d.advertiseRoutes(routes); err != nil {
		return routing{}, err
	}
	found := routing{Approved: []netip.Prefix{}, SplitDNS: map[string][]string{}}
	if network := d.backend.NetMapNoPeers(); network != nil && network.SelfNode.Valid() {
		allowed := network.SelfNode.AllowedIPs().AsSlice()
		for _, route := range routes {
			if slices.Contains(allowed, route) {
				found.Approved = append(found.Approved, route)
			}
		}
		for domain, resolvers := range network.DNS.Routes {
			for _, resolver := range resolvers {
				found.SplitDNS[domain] = append(found.SplitDNS[domain], resolver.Addr)
			}
		}
	}
	d.peerAPIMu.Lock()
	d.isExitNode = slices.ContainsFunc(routes, tsaddr.IsExitRoute)
	d.peerAPIMu.Unlock()
	return found, d.closeUnusedPeerAPI()
}

// isRouted reports whether a client dialled another address than the device's own. Call it once for each new flow.
//
// netstack adds each routed destination to its interface. It removes that address too early for a TCP reply, removes
// the wrong one for 4via6, and never removes it for UDP. With spoofing no flow needs the address, so all are dropped.
func (d *device) isRouted(dialed netip.Addr) bool {
	if d.isOwnAddress.Load()(dialed) {
		return false
	}
	d.allowSpoofing()
	d.dropSubnetAddresses()
	return true
}
