package main

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// startSlots limits how many devices load their first network map at once. Loading a map takes far more
	// memory than holding it, and so much CPU that hundreds of devices would delay the heartbeat.
	startSlots = 8
	// slotTimeout frees a slot for other devices if the control server does not answer.
	slotTimeout = 15 * time.Second
	startRetry  = 250 * time.Millisecond

	// startReserve is the memory that new hosts must leave free for connections.
	startReserve = 16 << 20
	// The memory that a host needs, from docs/performance.md.
	bytesPerHost = 1536 << 10
	bytesPerPeer = 15 << 10
	// assumedPeers is the estimate until some device has received a network map.
	assumedPeers = 1000
)

// startLimiter lets devices start as fast as memory allows.
type startLimiter struct {
	slots chan struct{}
	// loading counts the devices that have started, but whose network maps do not use memory yet.
	loading atomic.Int64
	// waiting counts the devices that would not have enough memory even if no device were loading.
	waiting atomic.Int64
	peers   atomic.Pointer[int64] // the peer count in the latest network map of any device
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

// waitToStart returns a slot once there is enough memory, or nil if the context ends first. It calls report
// when a shortage begins or changes, and with nil when the shortage ends.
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
		// The device counts as loading until the next memory sample includes its network map.
		time.AfterFunc(2*busyPoll, func() { b.loading.Add(-1) })
		b.wake()
		if timeout.Stop() {
			<-b.slots
		}
	})
	return slot
}
