package main

import (
	"net"
	"net/netip"
	"time"

	"tailscale.com/types/ipproto"
)

// handshakeTimeout is how long a dialled socket waits for its client. netstack does not report a client that gives up.
const handshakeTimeout = 30 * time.Second

// acceptTCP is called for each SYN, in a goroutine of its own. A port that is not open gets a reset, because
// netstack's default would forward it to the pod's loopback. The proxy dials while the handshake is under way.
func (d *device) acceptTCP(client, dialed netip.AddrPort) (handler func(net.Conn), intercept bool) {
	growStack()
	d.awaitListening(dialed.Port())
	isRouted, isOpen := d.lookUp(ipproto.TCP, dialed)
	isQuery := !isRouted && dialed.Port() == peerAPIPort && d.isAppConnector.Load()
	if !isOpen && !isQuery || !d.acceptsConnections() || !d.admit(admissionTimeout) {
		return nil, true
	} else if isQuery {
		return func(conn net.Conn) { d.serveAppDNS(client, conn) }, true
	}
	c := d.reportClient(connectionEvent{Protocol: "TCP", Client: client, Dialed: dialed, Routed: isRouted})
	if isRouted {
		// A closed port behind a router must refuse the client.
		socket := c.awaitSocket()
		if socket == noSocket {
			c.finish(nil)
			return nil, true
		}
		c.socketFromProxy <- socket
	}
	expiry := time.AfterFunc(handshakeTimeout, func() { c.finish(nil) })
	return func(conn net.Conn) {
		if expiry.Stop() {
			d.relayTCP(c, conn)
		} else {
			abort(conn)
		}
	}, true
}

func abort(conn net.Conn) {
	if endpoint, _, err := endpointOf(conn); err == nil {
		endpoint.Abort()
	}
}

// relayTCP may return before the connection ends.
func (d *device) relayTCP(c *connection, conn net.Conn) {
	endpoint, events, err := endpointOf(conn)
	if err != nil {
		c.finish(err)
		conn.Close()
		return
	}
	d.openTCP.Add(1)
	done := func() {
		c.finish(nil)
		endpoint.Close() // keeping conn would cost each connection its deadlines' memory
		d.openTCP.Add(-1)
	}
	relayTCP(c, newTailnetConn(endpoint, events, &d.downloads), d.budget, d.settings.keepalive, done)
}
