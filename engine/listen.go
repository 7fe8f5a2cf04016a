package main

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/types/ipproto"
	"tailscale.com/util/set"
)

// A client that gets a reset gives up, and one that gets no answer sends its SYN again. So a device that is
// about to move, or has just arrived, does not answer.

// startPatience is how long after a device's start a SYN may wait for its port to open.
const startPatience = 5 * time.Second

// portRanges has the first and the last port of each range.
type portRanges [][2]uint16

func (ranges portRanges) Contains(port uint16) bool {
	return slices.ContainsFunc(ranges, func(r [2]uint16) bool { return r[0] <= port && port <= r[1] })
}

// ports is the proxy's last listen command.
type ports struct {
	tcp, udp portRanges
	// opening are the TCP ports that wait for a certificate.
	opening set.Set[uint16]
	// isPaused makes every SYN wait.
	isPaused bool
	replaced chan struct{}
}

func (d *device) listen(c command) {
	next := &ports{c.TCP, c.UDP, set.SetOf(c.Opening), c.Paused, make(chan struct{})}
	if last := d.ports.Swap(next); last != nil {
		close(last.replaced)
	}
}

// awaitListening returns when a SYN for this port can get its answer, or the device has left the tailnet.
func (d *device) awaitListening(port uint16) {
	select {
	case <-d.prepared:
	case <-d.closed:
		return
	}
	starting, cancel := context.WithDeadline(context.Background(), d.preparedAt.Add(startPatience))
	defer cancel()
	for {
		current := d.ports.Load()
		var timeout <-chan struct{}
		if !current.isPaused && d.ctx.Err() == nil {
			if !current.opening.Contains(port) || starting.Err() != nil {
				return
			}
			timeout = starting.Done()
		}
		select {
		case <-current.replaced:
		case <-timeout:
		case <-d.closed:
			return
		}
	}
}

// lookUp finds out whether a new flow is routed, and if not, whether its port is open.
func (d *device) lookUp(protocol ipproto.Proto, dialed netip.AddrPort) (isRouted, isOpen bool) {
	if s := d.serviceAt(dialed.Addr()); s != nil && protocol == ipproto.TCP {
		return false, s.TCP.Contains(dialed.Port())
	} else if s != nil {
		return false, s.UDP.Contains(dialed.Port())
	} else if d.isRouted(dialed.Addr()) {
		return true, true
	} else if protocol == ipproto.TCP {
		return false, d.ports.Load().tcp.Contains(dialed.Port())
	}
	return false, d.ports.Load().udp.Contains(dialed.Port())
}
