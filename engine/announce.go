package main

import (
	"context"
	"net/netip"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// WireGuard tries a lost handshake again only after 5 s. A client loses one if it tries a device
// that is new or has just moved, so this file spares it that wait.

const (
	announceTimeout = 5 * time.Second
	announceRetry   = 200 * time.Millisecond
	announceRounds  = 4

	// relayTimeout bounds the wait for a relay, as a tailnet may have none that answers.
	relayTimeout = 10 * time.Second
	relayPoll    = 10 * time.Millisecond
)

// hideUntilReachable keeps a new device's discovery key from the control server until the device has
// reached its relay. A client starts no handshake with a peer that has no such key.
func (d *device) hideUntilReachable() error {
	control, err := controlClientOf(d.backend)
	if control == nil {
		return err
	}
	control.SetDiscoPublicKey(key.DiscoPublic{})
	d.discoKeyPublished.Go(func() {
		// The login has no deadline, but its end gives the start slot back.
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
	return nil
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

// announce starts a handshake with each peer that was using the device before it moved. Those peers
// would send theirs to the old pod.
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
	// Pings overlap, so that a slow path is not taken for a dead one.
	pongs := make(chan time.Duration, announceTimeout/announceRetry+1)
	ping := func(kind tailcfg.PingType) {
		if pong, err := d.backend.Ping(ctx, address, kind, 0); err == nil && pong.Err == "" && kind == tailcfg.PingDisco {
			pongs <- time.Duration(pong.LatencySeconds * float64(time.Second))
		}
	}

	// An answer shows that the peer has learnt of this run of the device. After a start from a cached
	// network map only the handshake can tell it.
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
		// With its paths forgotten, the device's next packet comes with a list of its addresses.
		// The answer to that packet may still go to the old one, and so there is another round.
		d.rebinds.Do(d.server.Sys().MagicSock.Get().Rebind) // one serves all peers
		d.wireguard.RemovePeer(found.Node.Key().Raw32())
		go ping(tailcfg.PingTSMP)
		select {
		case <-time.After(announceRetry + 2*roundTrip):
		case <-ctx.Done():
			return
		}
	}
}
