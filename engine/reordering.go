package main

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

// netstack takes a packet for lost as soon as two later ones have arrived, and slows down each time. Linux waits for a
// quarter of a round trip, and for up to a whole one on a path that reorders (RFC 8985). So a peer's report of a gap is
// kept from netstack until the gap is that old.

type flow struct{ peer, own netip.AddrPort }

// downloads are the flows on which a device is sending much data.
type downloads struct {
	deliver func(*buffer.View)
	mu      sync.RWMutex
	gaps    map[flow]*gaps
}

// gaps is what a peer has reported about the data that it lacks.
type gaps struct {
	mu       sync.Mutex
	patience time.Duration
	// maxPatience applies once a gap has closed by itself.
	maxPatience time.Duration
	// overtaken has the data that has arrived beyond a gap, the oldest first.
	overtaken []arrival
	// report is the last acknowledgement as it was sent. timer delivers it if no other follows.
	report []byte
	timer  *time.Timer
	// acknowledged is the number of the latest acknowledgement.
	acknowledged atomic.Uint32
}

type arrival struct {
	end seqnum.Value
	at  time.Time
}

func (d *downloads) add(f flow, roundTrip time.Duration) (g *gaps, remove func()) {
	g = &gaps{patience: max(roundTrip/4, time.Millisecond)}
	// A lost packet must still be sent again, and acknowledged, before the retransmit timeout.
	g.maxPatience = max(g.patience, min(roundTrip, tcp.MinRTO*3/4-roundTrip))
	g.timer = time.AfterFunc(time.Hour, func() {
		g.mu.Lock()
		report := g.report
		g.report = nil
		g.mu.Unlock()
		if len(report) > 0 {
			d.deliver(buffer.NewViewWithData(report))
		}
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.gaps[f] = g
	return g, func() {
		g.timer.Stop()
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.gaps[f] == g {
			delete(d.gaps, f)
		}
	}
}

// hideReordering blanks a segment's selective acknowledgements while its first gap is young.
func (d *downloads) hideReordering(s segment) {
	var g *gaps
	d.mu.RLock()
	if len(d.gaps) > 0 {
		g = d.gaps[s.flow()]
	}
	d.mu.RUnlock()
	if g != nil {
		g.inspect(s)
	}
}

func (g *gaps) inspect(s segment) {
	g.mu.Lock()
	defer g.mu.Unlock()
	acknowledged, option := seqnum.Value(s.tcp.AckNumber()), sackOption(s.tcp.Options())
	g.acknowledged.Store(uint32(acknowledged))
	if len(g.overtaken) > 0 && g.overtaken[0].end.LessThanEq(acknowledged) && time.Since(g.overtaken[0].at) < g.patience {
		g.patience = g.maxPatience
	}
	g.overtaken = slices.DeleteFunc(g.overtaken, func(a arrival) bool { return a.end.LessThanEq(acknowledged) })
	if g.report = g.report[:0]; option == nil {
		return
	}
	end, now := acknowledged, time.Now()
	for _, block := range header.ParseTCPOptions(option).SACKBlocks {
		if end.LessThan(block.End) {
			end = block.End
		}
	}
	if end == acknowledged {
		return // the peer only reports a duplicate
	}
	// An eighth of the patience is precise enough, and keeps the list short.
	if n := len(g.overtaken); n > 0 && (now.Sub(g.overtaken[n-1].at) < g.patience/8 || n > 64) {
		g.overtaken[n-1].end = end
	} else {
		g.overtaken = append(g.overtaken, arrival{end, now})
	}
	if wait := g.patience - now.Sub(g.overtaken[0].at); wait > 0 {
		if len(s.tcp.Payload()) == 0 {
			g.report = append(g.report, s.packet...)
			g.timer.Reset(wait)
		}
		for i := range option {
			option[i] = header.TCPOptionNOP
		}
	}
}

func sackOption(options []byte) []byte {
	for len(options) >= 2 && options[0] != header.TCPOptionEOL {
		length := 1
		if options[0] != header.TCPOptionNOP {
			if length = int(options[1]); length < 2 || length > len(options) {
				return nil
			}
		}
		if options[0] == header.TCPOptionSACK {
			return options[:length]
		}
		options = options[length:]
	}
	return nil
}
