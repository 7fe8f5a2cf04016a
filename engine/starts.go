package main

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// startSlots bounds the devices that load their first network map at once. That takes far more
	// memory than holding it, and so much CPU that hundreds would starve the heartbeat.
	startSlots = 8
	// slotTimeout gives the others their turn if the control server does not answer a device.
	slotTimeout = 15 * time.Second
	startRetry  = 250 * time.Millisecond

	// startReserve keeps hosts from taking the memory that their connections need.
	startReserve = 16 << 20
	// A host's memory, as docs/performance.md gives it.
	bytesPerHost = 1536 << 10
	bytesPerPeer = 15 << 10
	// assumedPeers stands in until a device has had a network map.
	assumedPeers = 1000
)

// startLimiter lets devices start as fast as memory allows.
type startLimiter struct {
	slots chan struct{}
	// loading devices have started, but their network maps have yet to take up memory.
	loading atomic.Int64
	// waiting devices wait for memory that no loading device accounts for.
	waiting atomic.Int64
	peers   atomic.Pointer[int64] // of the last device that had a network map
}

type startSlot struct {
	release  func()
	released chan struct{}
}

func (s *startLimiter) setPeerCount(count int64) {
	s.peers.Store(&count)
}

// hostBytes estimates the memory of one more host.
func (s *startLimiter) hostBytes(peersIfUnknown int64) (bytes, peers int64) {
	peers = peersIfUnknown
	if known := s.peers.Load(); known != nil {
		peers = *known
	}
	return bytesPerHost + peers*bytesPerPeer, peers
}

// waitToStart gives a slot once there is memory, or nil if the context ends first. It reports a lack of
// memory, each change in it, and its end.
func (b *budget) waitToStart(ctx context.Context, report func(*shortage)) *startSlot {
	var reported shortage
	for {
		select {
		case b.slots <- struct{}{}:
		case <-ctx.Done():
			return nil
		}
		needed, peers := b.hostBytes(0)
		perLoadingDevice, _ := b.hostBytes(assumedPeers)
		others, spare := b.loading.Add(1)-1, b.free.Load()-startReserve-needed
		if spare >= others*perLoadingDevice {
			if reported != (shortage{}) {
				report(nil)
			}
			return b.newSlot()
		}
		b.loading.Add(-1)
		<-b.slots
		if now := (shortage{b.limit.Load(), peers, needed}); spare < 0 && now != reported {
			if reported == (shortage{}) {
				b.waiting.Add(1)
				defer b.waiting.Add(-1)
			}
			reported = now
			report(&now)
		}
		select {
		case <-time.After(startRetry):
		case <-ctx.Done():
			return nil
		}
	}
}

func (b *budget) newSlot() *startSlot {
	b.wake()
	slot := &startSlot{released: make(chan struct{})}
	timeout := time.AfterFunc(slotTimeout, func() { <-b.slots })
	slot.release = sync.OnceFunc(func() {
		close(slot.released)
		// The device counts until the next sample of the container's memory has it.
		time.AfterFunc(2*busyPoll, func() { b.loading.Add(-1) })
		b.wake()
		if timeout.Stop() {
			<-b.slots
		}
	})
	return slot
}
