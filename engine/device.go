package main

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"tailscale.com/ipn"
	"tailscale.com/tsnet"
	"tailscale.com/types/logger"
	"tailscale.com/types/views"
	"tailscale.com/util/set"
)

const (
	// resetGrace lets the resets of open connections leave before WireGuard closes.
	resetGrace = 250 * time.Millisecond
	// logoutRetry spaces the attempts to tell an unreachable control server.
	logoutRetry = 2 * time.Second
	memoryRetry = 250 * time.Millisecond
)

// starting bounds the CPU-heavy part of starting, so that hundreds of devices do not starve the heartbeat.
// Their logins still run side by side.
var starting = make(chan struct{}, 8)

// device is one member of a tailnet.
type device struct {
	id       deviceID
	settings settings
	budget   *budget
	server   *tsnet.Server
	emit     func(event)
	// recentPeers are told that the device is here, once it first runs.
	recentPeers []netip.Addr
	rebinds     rate.Sometimes
	announce    sync.Once

	ctx           context.Context // ends when the device must stop
	stop          context.CancelFunc
	logoutWanted  context.Context
	requestLogout context.CancelFunc

	tcpPorts    atomic.Pointer[set.Set[uint16]]
	udpPorts    chan []uint16 // holds the latest set that has not been applied
	endpoints   []netip.AddrPort
	endpointsMu sync.Mutex
	connections atomic.Int64
	started     atomic.Bool
}

func newDevice(s settings, b *budget, c command, emit func(event)) *device {
	d := &device{id: c.Device, settings: s, budget: b, emit: emit, recentPeers: c.RecentPeers, udpPorts: make(chan []uint16, 1)}
	d.rebinds.Interval = hailRetry * 3 / 4
	d.ctx, d.stop = context.WithCancel(context.Background())
	d.logoutWanted, d.requestLogout = context.WithCancel(context.Background())
	// Ephemeral stays unset, as it logs out on every stop. AdvertiseTags stays
	// unset, as Headscale refuses it beside a key. The key carries both.
	d.server = &tsnet.Server{
		Dir:        filepath.Join(s.dir, fmt.Sprint(c.Device)),
		Hostname:   c.Hostname,
		ControlURL: c.ControlURL,
		AuthKey:    c.AuthKey,
		Port:       c.Port,
		UserLogf:   logger.Discard, // prints login URLs
		Store: newStore(c.State, func(state map[string][]byte) {
			emit(event{Event: eventState, Device: d.id, State: state})
		}),
	}
	if s.verbose {
		d.server.Logf = logger.WithPrefix(log.Printf, c.Hostname+": ")
	}
	d.listen(nil, nil)
	d.server.RegisterFallbackTCPHandler(d.acceptTCP)
	return d
}

func (d *device) listen(tcp, udp []uint16) {
	d.tcpPorts.Store(new(set.SetOf(tcp)))
	select {
	case <-d.udpPorts:
	default:
	}
	d.udpPorts <- udp
}

// admit tells whether there is memory for another connection, and says so now and then if not.
func (d *device) admit() bool {
	admitted := d.budget.admit(d.ctx)
	if !admitted && d.ctx.Err() == nil {
		d.budget.complaints.Do(func() { d.emit(event{Event: eventFull}) })
	}
	return admitted
}

func (d *device) advertise(endpoints []netip.AddrPort) {
	d.endpointsMu.Lock()
	d.endpoints = endpoints
	d.endpointsMu.Unlock()
	if d.started.Load() {
		d.applyEndpoints()
	}
}

func (d *device) applyEndpoints() {
	d.endpointsMu.Lock()
	defer d.endpointsMu.Unlock()
	d.server.Sys().MagicSock.Get().SetStaticEndpoints(views.SliceOf(d.endpoints))
}

// run lasts from the device's start until it is off the tailnet again.
func (d *device) run() {
	defer d.emit(event{Event: eventStopped, Device: d.id})
	defer os.RemoveAll(d.server.Dir)

	if !d.waitForTurn() {
		return
	}
	d.budget.stir()
	if d.budget.dirty.Swap(false) {
		debug.FreeOSMemory() // so that its buffers come fresh from the kernel
	}
	err := d.server.Start()
	<-starting
	if err == nil {
		defer d.server.Close()
		d.started.Store(true)
		d.applyEndpoints()
		go d.listenUDP()
		err = d.follow()
	}
	if d.ctx.Err() == nil && err != nil {
		d.report(status{Phase: phaseFailed, Message: err.Error()})
	}
	<-d.ctx.Done()
	if d.connections.Load() > 0 {
		time.Sleep(resetGrace)
	}
}

// waitForTurn takes a place in starting once there is memory, unless the device is stopped first.
func (d *device) waitForTurn() bool {
	for said := false; ; said = true {
		select {
		case starting <- struct{}{}:
		case <-d.ctx.Done():
			return false
		}
		if d.budget.room.Load() >= roomToStart {
			return true
		}
		<-starting
		if !said {
			d.report(status{Phase: phaseStarting, Message: "the pod is at its memory limit; raise it, or add replicas"})
		}
		time.Sleep(memoryRetry)
	}
}

// follow reports the device's status until it is stopped or logged out.
func (d *device) follow() error {
	client, err := d.server.LocalClient()
	if err != nil {
		return err
	}
	if d.settings.acceptRoutes {
		if _, err := client.EditPrefs(d.ctx, &ipn.MaskedPrefs{Prefs: ipn.Prefs{RouteAll: true}, RouteAllSet: true}); err != nil {
			return err
		}
	}
	watching, stopWatching := context.WithCancel(d.ctx)
	defer stopWatching()
	defer context.AfterFunc(d.logoutWanted, stopWatching)()

	_, noProfile := d.server.Store.ReadState(ipn.CurrentProfileStateKey)
	err = watchStatus(watching, client, noProfile != nil, d.report)
	if d.logoutWanted.Err() == nil {
		return err
	}
	for client.Logout(d.ctx) != nil {
		select {
		case <-d.ctx.Done():
			return nil
		case <-time.After(logoutRetry):
		}
	}
	d.report(status{Phase: phaseLoggedOut})
	return nil
}

func (d *device) report(s status) {
	if s.Phase == phaseRunning {
		d.announce.Do(d.hailPeers)
		s.Port = d.server.Sys().MagicSock.Get().LocalPort()
	}
	if key := d.server.AuthKey; key != "" {
		s.Message = strings.ReplaceAll(s.Message, key, "[key]") // a server may quote it
	}
	d.emit(event{Event: eventStatus, Device: d.id, Status: &s})
}
