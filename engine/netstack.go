package main

import (
	"fmt"
	"math"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

const (
	maxRetransmitTimeout = 3 * time.Second
	// unlimitedRetries stops netstack from giving up on a peer. tailnetConn.isDead decides that.
	unlimitedRetries = math.MaxInt32
)

// tuneTCP changes the settings with which netstack's TCP does worse than the kernel's. RACK stays off: with it, a
// download all but stops after a burst of losses.
func tuneTCP(s *stack.Stack, keepalive time.Duration) error {
	for _, option := range []tcpip.SettableTransportProtocolOption{
		// Behind a forwarder, netstack drops the SYN of a client that reuses a port in TIME-WAIT.
		new(tcpip.TCPTimeWaitTimeoutOption(0)),
		// Zero-window probes double the retransmit timeout, and netstack never resets it.
		new(tcpip.TCPMaxRTOOption(max(min(maxRetransmitTimeout, keepalive/2), tcp.MinRTO))),
		new(tcpip.TCPMaxRetriesOption(unlimitedRetries)),
	} {
		if err := s.SetTransportProtocolOption(tcp.ProtocolNumber, option); err != nil {
			return fmt.Errorf("setting netstack's %T: %v", option, err)
		}
	}
	return nil
}

// allowSpoofing lets netstack answer from addresses that are not on its interface.
func (d *device) allowSpoofing() {
	d.spoofing.Do(func() {
		if err := d.stack.SetSpoofing(netstackInterface, true); err != nil {
			d.report(status{Phase: phaseFailed, Message: fmt.Sprint("netstack cannot answer from other addresses: ", err)})
		}
	})
}
