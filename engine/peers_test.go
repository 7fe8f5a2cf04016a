package main

import "testing"

func TestListingActivePeersDoesNotAllocateForIdlePeers(t *testing.T) {
	d := startOffline(t)
	addPeers(d, 5000)
	// Reading every peer would allocate once per peer. The device's own goroutines also allocate a little.
	allocations := testing.AllocsPerRun(100, func() {
		if active, err := d.activePeers(); err != nil || active.Direct+active.Relayed > 0 {
			t.Fatalf("got %+v, %v", active, err)
		}
	})
	if allocations > 500 {
		t.Fatalf("one query allocated %v times", allocations)
	}
}
