package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// acceptTCP decides on each SYN. A port that is not open gets a reset, never
// netstack's default of a forward to the pod's loopback.
func (d *device) acceptTCP(client, dialed netip.AddrPort) (handler func(net.Conn), intercept bool) {
	if d.ctx.Err() != nil || !d.tcpPorts.Load().Contains(dialed.Port()) || !d.admit() {
		return nil, true
	}
	g := greeting{Device: d.id, Protocol: "TCP", Client: client, Dialed: dialed}
	return func(conn net.Conn) { d.relayTCP(conn, func() (net.Conn, error) { return d.greet(g) }) }, true
}

// relayTCP joins a tailnet connection to the proxy, and resets it unless it ends cleanly.
func (d *device) relayTCP(conn net.Conn, connect func() (net.Conn, error)) {
	d.connections.Add(1)
	defer d.connections.Add(-1)
	defer conn.Close()
	if peer, err := newTailnetConn(conn); err == nil {
		peer.keepAlive(d.settings.keepalive)
		if d.handOver(peer, connect) != nil {
			peer.reset()
		}
	}
}

// greet opens a connection to the proxy and says whom it is for.
func (d *device) greet(g greeting) (net.Conn, error) {
	payload, err := json.Marshal(g)
	if err != nil {
		return nil, err
	}
	proxy, err := net.Dial("unix", d.settings.socket)
	if err != nil {
		return nil, err
	}
	if err := writeFrame(proxy, payload); err != nil {
		proxy.Close()
		return nil, err
	}
	return proxy, nil
}

// handOver returns nil once both sides have sent their FIN, and an error as
// soon as either breaks off.
func (d *device) handOver(peer tailnetConn, connect func() (net.Conn, error)) error {
	proxy, err := connect()
	if err != nil {
		return err
	}
	defer proxy.Close()

	ctx, abort := context.WithCancelCause(d.ctx)
	defer abort(nil)
	defer peer.onFailure(func() { abort(errPeerLost) })()

	toProxy := d.budget.meter(proxy, peer.roundTrip(), peer.setReceiveBuffer)
	toPeer := d.budget.meter(peer, peer.roundTrip(), peer.setSendBuffer)
	sent := make(chan struct{})
	received := make(chan struct{})
	go func() {
		defer close(sent)
		// When the proxy stops reading, what it wrote before is still delivered.
		if err := packStream(toProxy, peer); err != nil && !errors.Is(err, syscall.EPIPE) {
			abort(err)
		}
	}()
	go func() {
		if err := unpackStream(toPeer, proxy); err != nil {
			abort(err)
			return
		}
		peer.CloseWrite()
		close(received)
		proxy.Read(make([]byte, 1)) // returns when the proxy hangs up
		if !peer.finished() {
			abort(errProxyLeft)
		}
	}()
	for _, direction := range []chan struct{}{sent, received} {
		select {
		case <-direction:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

var (
	errPeerLost  = errors.New("the client reset the connection or stopped answering")
	errProxyLeft = errors.New("the proxy hung up before the client had finished")
)
