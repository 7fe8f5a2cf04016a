package main

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/ipn"
	"tailscale.com/net/tsaddr"
)

// handshakeTimeout is how long a dialled socket waits for its client. netstack does not report a client that gives up.
const handshakeTimeout = 30 * time.Second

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

// routeTCP waits for the proxy's dial before the handshake, so that a closed port refuses the client.
func (d *device) routeTCP(client, dialed netip.AddrPort) (handler func(net.Conn), intercept bool) {
	if !d.acceptsConnections() || !d.admit(admissionTimeout) {
		return nil, true
	}
	c := d.reportClient(connectionEvent{Protocol: "TCP", Client: client, Dialed: dialed, Routed: true})
	socket := c.awaitSocket()
	if socket == noSocket {
		c.finish(nil)
		return nil, true
	}
	c.socketFromProxy <- socket
	expiry := time.AfterFunc(handshakeTimeout, func() { c.finish(nil) })
	return func(conn net.Conn) {
		if expiry.Stop() {
			d.relayTCP(c, conn)
		} else {
			abort(conn)
		}
	}, true
}
