package main

import (
	"net/netip"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

const (
	shortPathRoundTrip = 10 * time.Millisecond
	// shortPathPackets is a congestion window that keeps both ends of a short path busy.
	shortPathPackets = 1024
	// downloadBytes is how much a connection sends before it counts as a download.
	downloadBytes = 32 << 10
	// smallWindowPackets is the window below which CUBIC should grow as Reno does.
	smallWindowPackets = 128
	packetBytes        = 1200
	maxWindowPackets   = maxWindow / packetBytes
)

// download corrects netstack's congestion control for one connection, while that sends much data.
type download struct {
	endpoint  tcpip.Endpoint
	all       *downloads
	roundTrip time.Duration
	written   int
	isWatched atomic.Bool
}

// newDownload keeps slow start going on a short path, unless a packet is lost. netstack ends slow start when the
// round-trip time rises. It measures that in whole milliseconds, so it would end after a few packets.
func newDownload(endpoint tcpip.Endpoint, all *downloads, roundTrip time.Duration) *download {
	if roundTrip <= shortPathRoundTrip {
		setSlowStartLimit(endpoint, shortPathPackets) // a failure only makes the transfer slower
	}
	return &download{endpoint: endpoint, all: all, roundTrip: roundTrip}
}

func (d *download) count(bytes int) {
	if d.written += bytes; d.written >= downloadBytes {
		if d.written = 0; !d.isWatched.Swap(true) {
			go d.watch()
		}
	}
}

// watch returns once the connection has sent nothing for longer than a retransmission can take.
func (d *download) watch() {
	defer d.isWatched.Store(false)
	peer, _ := d.endpoint.GetRemoteAddress()
	own, _ := d.endpoint.GetLocalAddress()
	reports, remove := d.all.add(flow{addressOf(peer.Addr, peer.Port), addressOf(own.Addr, own.Port)}, d.roundTrip)
	defer remove()
	period, stats := 2*d.roundTrip, d.endpoint.Stats().(*tcp.Stats)
	if d.roundTrip <= shortPathRoundTrip {
		period = time.Second
	}
	var last tcpip.TCPInfoOption
	for pause, sent := period, uint64(0); pause <= 2*maxRetransmitTimeout; {
		since, acknowledged := time.Now(), reports.acknowledged.Load()
		time.Sleep(pause)
		var now tcpip.TCPInfoOption
		if stats.SegmentsSent.Value() == sent || d.endpoint.GetSockOpt(&now) != nil {
			pause *= 2
			continue
		}
		packets := float64(int32(reports.acknowledged.Load()-acknowledged)) / packetBytes
		delivered := packets * d.roundTrip.Seconds() / time.Since(since).Seconds()
		if limit := nextSlowStartLimit(last, now, delivered, stats.SendErrors.Retransmits.Value() > 0); limit > 0 {
			setSlowStartLimit(d.endpoint, limit)
		}
		pause, sent, last = period, stats.SegmentsSent.Value(), now
	}
}

// nextSlowStartLimit returns the window to grow to, or 0. last is from two round trips ago, and delivered is how many
// packets the peer has since acknowledged in each round trip of the empty path.
func nextSlowStartLimit(last, now tcpip.TCPInfoOption, delivered float64, hasLost bool) int {
	window := int(now.SndCwnd)
	switch {
	case now.CcState != tcpip.Open || now.SndCwnd < now.SndSsthresh || window >= maxWindowPackets:
		return 0
	case !hasLost && last.SndCwnd > 0 && delivered > 0.8*float64(last.SndCwnd):
		// A moment's delay has ended slow start, but no queue has built up. It goes on with care, as in RFC 9406.
		// netstack's smoothed round-trip time would show a queue too late.
		return window + window/2
	case window < smallWindowPackets && now.SndCwnd == last.SndCwnd:
		// netstack rounds each increase down to whole packets. RFC 9438 asks for half a packet in each round trip.
		return window + 1
	}
	return 0
}

func addressOf(ip tcpip.Address, port uint16) netip.AddrPort {
	address, _ := netip.AddrFromSlice(ip.AsSlice())
	return netip.AddrPortFrom(address.Unmap(), port)
}
