package main

import (
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip"
)

func TestSlowStartGoesOnOnlyWhileThePathDeliversTheWholeWindow(t *testing.T) {
	for name, c := range map[string]struct {
		window    uint32
		delivered float64
		hasLost   bool
		want      int
	}{
		"an empty path":               {1000, 950, false, 1500},
		"a queue":                     {1000, 600, false, 0},
		"after a loss":                {1000, 950, true, 0},
		"a small window after a loss": {20, 20, true, 21},
	} {
		info := tcpip.TCPInfoOption{CcState: tcpip.Open, SndCwnd: c.window, SndSsthresh: c.window}
		if got := nextSlowStartLimit(info, info, c.delivered, c.hasLost); got != c.want {
			t.Errorf("%s: the limit is %d, not %d", name, got, c.want)
		}
	}
}
