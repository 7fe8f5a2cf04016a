package main

import (
	"errors"
	"net"
	"net/netip"

	"tailscale.com/ipn"
)

// setFunnel opens exactly these ports to the internet, as far as the tailnet's policy allows.
func (d *device) setFunnel(ports []uint16) error {
	d.peerAPIMu.Lock()
	defer d.peerAPIMu.Unlock()
	self := d.backend.StatusWithoutPeers().Self
	config := new(ipn.ServeConfig)
	var refusal error
	for _, port := range ports {
		if err := ipn.CheckFunnelAccess(port, self); err != nil {
			refusal = err
		} else if domains := d.server.CertDomains(); len(domains) == 0 {
			refusal = errors.New("the control server issues no certificates")
		} else {
			config.SetFunnel(domains[0], port, true)
		}
	}
	// The config is part of the saved identity, so a device that never used Funnel does not get one.
	if current := d.backend.ServeConfig(); config.IsFunnelOn() || current.Valid() && current.HasAllowFunnel() {
		if err := d.backend.SetServeConfig(config, ""); err != nil {
			return err
		}
	}
	d.usesFunnel = config.IsFunnelOn()
	return errors.Join(refusal, setPeerAPI(d.backend, d.usesFunnel || d.isExitNode))
}

// closeUnusedPeerAPI undoes Tailscale's opening of the peer API, which follows each change of the device's
// addresses. Funnel's relays connect to that API, and an exit node's clients send their DNS queries there. The
// tailnet's access rules do not apply to it.
func (d *device) closeUnusedPeerAPI() error {
	d.peerAPIMu.Lock()
	defer d.peerAPIMu.Unlock()
	return setPeerAPI(d.backend, d.usesFunnel || d.isExitNode)
}

// acceptFunnel is called for each client that a relay brings to a port in the serve config.
func (d *device) acceptFunnel(client netip.AddrPort, port uint16) func(net.Conn) {
	if !d.ports.Load().tcp.Contains(port) || !d.acceptsConnections() {
		return nil
	}
	return func(conn net.Conn) {
		if relayed, ok := conn.(*ipn.FunnelConn); ok {
			conn = relayed.Conn
		}
		dialed := netip.AddrPortFrom(netip.IPv4Unspecified(), port)
		if d.admit(admissionTimeout) {
			d.relayTCP(d.reportClient(connectionEvent{Protocol: "TCP", Client: client, Dialed: dialed, Funnel: true}), conn)
		} else {
			abort(conn)
		}
	}
}
