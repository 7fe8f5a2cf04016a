package main

import (
	"net/netip"
	"slices"

	"tailscale.com/net/tsaddr"
	"tailscale.com/util/set"
)

// advertiseRoutes returns what an app connector has learnt, once it has a network map.
func (d *device) advertiseRoutes(routes []netip.Prefix, app *appSettings) (*learning, error) {
	a := &d.routes
	a.Lock()
	defer a.Unlock()
	a.configure(routes, app)
	d.isAppConnector.Store(app != nil)
	network := d.backend.NetMapNoPeers()
	if app == nil || network == nil || !network.SelfNode.Valid() {
		return nil, d.publishRoutes()
	} else if err := a.follow(network.SelfNode); err != nil {
		return nil, err
	}
	found, allowed := &learning{Domains: len(a.domains), Routes: len(a.learnt)}, set.SetOf(network.SelfNode.AllowedIPs().AsSlice())
	for _, learnt := range a.learnt {
		if !allowed.Contains(learnt.Route) {
			found.Waiting++
		}
	}
	if a.refused.IsValid() {
		found.Refused = a.refused.String()
	}
	return found, d.publishRoutes()
}

// setRoutes advertises these routes and the learnt ones, and returns what the control server makes of them.
func (d *device) setRoutes(routes []netip.Prefix, app *appSettings) (routing, error) {
	learnt, err := d.advertiseRoutes(routes, app)
	if err != nil {
		return routing{}, err
	}
	found := routing{Approved: []netip.Prefix{}, SplitDNS: map[string][]string{}, Learning: learnt}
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
