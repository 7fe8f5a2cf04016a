package main

import (
	"context"
	"net/netip"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// WireGuard retries a lost handshake only after 5 s. A client loses a handshake if it connects to a device
// that is new or has just moved. This file avoids that delay.

const (
	announceTimeout = 5 * time.Second
	announceRetry   = 200 * time.Millisecond
	announceRounds  = 4

	// relayTimeout limits the wait for a DERP relay, because a tailnet may have no working relay.
	relayTimeout = 10 * time.Second
	relayPoll    = 10 * time.Millisecond
)

// hideUntilReachable does not send a new device's discovery key to the control server until the device has
// reached its relay. Clients start no handshake with a peer that has no discovery key.
func (d *device) hideUntilReachable() {
	control := d.control.Load()
	control.SetDiscoPublicKey(key.DiscoPublic{})
	d.discoKeyPublished.Go(func() {
		// Wait for the login, which releases the start slot when it ends. The login has no timeout of its
		// own.
		select {
		case <-d.slot.released:
		case <-time.After(announceTimeout):
		}
		for start := time.Now(); !d.hasReachedRelay() && time.Since(start) < relayTimeout; time.Sleep(relayPoll) {
			if d.ctx.Err() != nil {
				return
			}
		}
		control.SetDiscoPublicKey(d.server.Sys().MagicSock.Get().DiscoPublicKey())
	})
}

func (d *device) hasReachedRelay() bool {
	relays := d.backend.DERPMap()
	if relays == nil {
		return false
	}
	for region := range relays.Regions {
		if !d.server.Sys().HealthTracker.Get().GetDERPRegionReceivedTime(region).IsZero() {
			return true
		}
	}
	return len(relays.Regions) == 0
}

// announce starts a handshake with each peer that was using the device before it moved. Otherwise those
// peers would send their handshakes to the old pod.
func (d *device) announce() {
	for _, address := range d.recentPeers {
		go d.announceTo(address)
	}
}

func (d *device) announceTo(address netip.Addr) {
	ctx, cancel := context.WithTimeout(d.ctx, announceTimeout)
	defer cancel()
	found, isPeer := d.backend.PeerForIP(address)
	if !isPeer {
		return
	}
	// Pings overlap, so that a slow path is not mistaken for a dead one.
	pongs := make(chan time.Duration, announceTimeout/announceRetry+1)
	ping := func(kind tailcfg.PingType) {
		if pong, err := d.backend.Ping(ctx, address, kind, 0); err == nil && pong.Err == "" && kind == tailcfg.PingDisco {
			pongs <- time.Duration(pong.LatencySeconds * float64(time.Second))
		}
	}

	// A pong shows that the peer knows the device's new discovery key. A device that started from a cached
	// network map does not wait for a pong, because only the handshake can give the peer that key.
	var roundTrip time.Duration
	netMap := d.backend.NetMapNoPeers()
	for answered := netMap == nil || netMap.Cached; !answered; {
		go ping(tailcfg.PingDisco)
		select {
		case roundTrip = <-pongs:
			answered = true
		case <-time.After(announceRetry):
		case <-ctx.Done():
			return
		}
	}

	for range announceRounds {
		if peer, known := d.server.Sys().Engine.Get().PeerByKey(found.Node.Key()); known && !peer.LastHandshake().IsZero() {
			return
		}
		// Rebind clears the device's paths, so the next packet is sent together with the device's addresses.
		// The peer's reply may still go to the old address, which is why there are several rounds.
		d.rebinds.Do(d.server.Sys().MagicSock.Get().Rebind) // one rebind is enough for all peers
		d.wireguard.RemovePeer(found.Node.Key().Raw32())
		go ping(tailcfg.PingTSMP)
		select {
		case <-time.After(announceRetry + 2*roundTrip):
		case <-ctx.Done():
			return
		}
	}
}
