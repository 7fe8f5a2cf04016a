package main

import (
	"context"
	"net/netip"
	"time"

	"tailscale.com/tailcfg"
)

// A client that was using a device when it moved sends its next handshake to the old pod, or to a
// relay that the new one has not reached yet, and tries again only after 5 s. So the device starts
// the handshake itself, and tells the client its new address.

const (
	hailPatience = 5 * time.Second
	hailRetry    = 200 * time.Millisecond
	hailRounds   = 4
)

func (d *device) hailPeers() {
	for _, address := range d.recentPeers {
		go d.hail(address)
	}
}

func (d *device) hail(address netip.Addr) {
	ctx, cancel := context.WithTimeout(d.ctx, hailPatience)
	defer cancel()
	client, err := d.server.LocalClient()
	if err != nil {
		return
	}
	who, err := client.WhoIs(ctx, address.String())
	if err != nil {
		return
	}
	// Pings overlap, so that a slow path is not taken for a dead one.
	pongs := make(chan time.Duration, hailPatience/hailRetry+1)
	ping := func(kind tailcfg.PingType) {
		if pong, err := client.Ping(ctx, address, kind); err == nil && pong.Err == "" && kind == tailcfg.PingDisco {
			pongs <- time.Duration(pong.LatencySeconds * float64(time.Second))
		}
	}

	// An answer shows that the client has learnt of this run of the device.
	var roundTrip time.Duration
	for answered := false; !answered; {
		go ping(tailcfg.PingDisco)
		select {
		case roundTrip = <-pongs:
			answered = true
		case <-time.After(hailRetry):
		case <-ctx.Done():
			return
		}
	}

	engine := d.server.Sys().Engine.Get()
	for range hailRounds {
		if peer, known := engine.PeerByKey(who.Node.Key); known && !peer.LastHandshake().IsZero() {
			return
		}
		// With its paths forgotten, the device's next packet comes with a list of its addresses.
		// The answer to that packet may still go to the old one, and so there is another round.
		d.rebinds.Do(d.server.Sys().MagicSock.Get().Rebind) // one serves all peers
		engine.ResetDevicePeer(who.Node.Key)
		go ping(tailcfg.PingTSMP)
		select {
		case <-time.After(hailRetry + 2*roundTrip):
		case <-ctx.Done():
			return
		}
	}
}
