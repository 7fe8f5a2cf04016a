package main

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"tailscale.com/control/controlclient"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/net/tstun"
	"tailscale.com/syncs"
	"tailscale.com/tsnet"
	"tailscale.com/types/logger"
	"tailscale.com/types/views"
	"tailscale.com/wgengine/netstack"
)

const (
	// resetGrace is the time for open connections to send their resets before WireGuard closes.
	resetGrace = 250 * time.Millisecond
	// logoutRetry is the pause between logout attempts while the control server is unreachable.
	logoutRetry = 2 * time.Second
)

// device is one member of a tailnet.
type device struct {
	id          deviceID
	settings    settings
	budget      *budget
	connections *connections
	server      *tsnet.Server
	backend     *ipnlocal.LocalBackend // can look up one peer, where the local API would encode all
	control     syncs.AtomicValue[controlclient.Client]
	internals   // valid once started is true
	downloads   downloads
	outbound    *outbound
	pings       syncs.Map[flow, chan []byte]
	store       *store
	files       savedFiles
	slot        *startSlot
	emit        func(event)

	// recentPeers used the device before it moved. It announces itself to them when it is first running.
	recentPeers       []netip.Addr
	firstRoutes       []netip.Prefix
	firstApp          *appSettings
	routes            appConnector
	isRelay           bool
	rebinds           rate.Sometimes
	announced         sync.Once
	discoKeyPublished sync.WaitGroup // done once peers may learn how to reach the device

	ctx           context.Context // ends when the device must stop
	stop          context.CancelFunc
	logoutWanted  context.Context
	requestLogout context.CancelFunc
	prepared      chan struct{} // closed at preparedAt
	preparedAt    time.Time
	closed        chan struct{} // closed once the device can send no packet

	answers                answers
	ports                  atomic.Pointer[ports]
	services               atomic.Pointer[map[netip.Addr]*service]
	endpoints              []netip.AddrPort
	endpointsMu            sync.Mutex
	usesFunnel, isExitNode bool // each needs the peer API
	peerAPIMu              sync.Mutex
	spoofing               sync.Once
	openTCP                atomic.Int64
	started                atomic.Bool
	hasLockAuthority       atomic.Bool
	isAppConnector         atomic.Bool
	wantsExitNode          atomic.Bool
}

func newDevice(s settings, b *budget, table *connections, c command, emit func(event)) *device {
	d := &device{id: c.Device, settings: s, budget: b, connections: table, emit: emit, recentPeers: c.RecentPeers, firstRoutes: c.Routes, firstApp: c.App, isRelay: c.IsRelay}
	d.routes.learnt = takeLearnt(c.State)
	d.rebinds.Interval = announceRetry * 3 / 4
	d.ctx, d.stop = context.WithCancel(context.Background())
	d.logoutWanted, d.requestLogout = context.WithCancel(context.Background())
	d.store = newStore(c.State, func(state map[string][]byte) { emit(event{Event: eventState, Device: d.id, State: state}) })
	// Ephemeral is not set, because it logs the device out at every stop. AdvertiseTags is not set, because
	// Headscale refuses it together with an auth key. The auth key carries both settings.
	d.server = &tsnet.Server{
		Dir:        filepath.Join(s.dir, fmt.Sprint(c.Device)),
		Hostname:   c.Hostname,
		ControlURL: c.ControlURL,
		AuthKey:    c.AuthKey,
		Port:       c.Port,
		UserLogf:   logger.Discard, // prints login URLs
		Store:      d.store,
		Tun:        inbound{tstun.NewFake(), d},
	}
	d.downloads = downloads{deliver: d.deliver, gaps: map[flow]*gaps{}}
	d.files = savedFiles{dir: d.server.Dir, store: d.server.Store}
	if s.verbose {
		d.server.Logf = logger.WithPrefix(log.Printf, c.Hostname+": ")
	}
	d.prepared, d.closed = make(chan struct{}), make(chan struct{})
	d.listen(command{})
	return d
}

// acceptsConnections is false before the device is set up, and from the moment that it must stop.
func (d *device) acceptsConnections() bool {
	return d.started.Load() && d.ctx.Err() == nil && d.canVerifyPeers()
}

// admit waits for memory for another connection. If there is none, it sends the proxy a rate-limited event.
func (d *device) admit(timeout time.Duration) bool {
	admitted := d.budget.admit(d.ctx, timeout)
	if !admitted && d.ctx.Err() == nil {
		d.budget.warnings.Do(func() { d.emit(event{Event: eventFull}) })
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

// run starts the device, and returns when the device has stopped.
func (d *device) run() {
	defer d.emit(event{Event: eventStopped, Device: d.id})
	defer os.RemoveAll(d.server.Dir)
	defer close(d.closed)

	if d.slot = d.budget.waitToStart(d.ctx, d.reportShortage); d.slot == nil {
		return
	}
	defer d.slot.release()
	if err := d.files.restore(); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", d.server.Hostname, err)
	}
	err := d.server.Start()
	if err == nil {
		defer d.server.Close()
		err = d.prepare()
	}
	if err == nil {
		defer d.files.startSaving()()
		err = d.reportUntilStopped()
	}
	if d.ctx.Err() == nil && err != nil {
		d.report(status{Phase: phaseFailed, Message: err.Error()})
	}
	<-d.ctx.Done()
	if d.openTCP.Load() > 0 {
		time.Sleep(resetGrace)
	}
}

// prepare configures a device that tsnet has just started, and lets it accept connections.
func (d *device) prepare() (err error) {
	if d.internals, err = internalsOf(d.server); err != nil {
		return err
	}
	// Until here netstack gets no packet, as tsnet leaves them to the tun.
	flows := d.server.Sys().Netstack.Get().(*netstack.Impl)
	flows.GetTCPHandlerForFlow, flows.GetUDPHandlerForFlow = d.acceptTCP, d.acceptUDP
	flows.ProcessLocalIPs, flows.ProcessSubnets, flows.CheckLocalTransportEndpoints = true, true, false
	// tsnet starts without routes. If its first map request said so, the control server would withdraw them.
	if _, err := d.advertiseRoutes(d.firstRoutes, d.firstApp); err != nil {
		return err
	}
	if d.server.AuthKey != "" {
		d.hideUntilReachable()
	}
	if err := tuneTCP(d.stack, d.settings.keepalive); err != nil {
		return err
	}
	d.backend.SetTCPHandlerForFunnelFlow(d.acceptFunnel)
	d.takePackets()
	// The saved state may have Services, whose clients must not come before their routes are loaded.
	if err := d.advertiseServices(nil); err != nil {
		return err
	}
	d.started.Store(true)
	d.preparedAt = time.Now()
	close(d.prepared)
	d.applyEndpoints()
	return nil
}

// reportUntilStopped reports the device's status until it is stopped or logged out.
func (d *device) reportUntilStopped() error {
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

func (d *device) reportShortage(missing *shortage) {
	d.emit(event{Event: eventStatus, Device: d.id, Status: &status{Phase: phaseStarting, Shortage: missing}})
}

func (d *device) report(s status) {
	if hasMap := len(s.Addresses) > 0; hasMap {
		d.budget.setPeerCount(d.countPeers())
		d.slot.release()
		d.files.saveLock()
		if err := d.closeUnusedPeerAPI(); err != nil {
			s.Phase, s.Message = phaseFailed, err.Error()
		}
	} else if s.Phase != phaseStarting {
		d.slot.release()
	}
	if s.Phase == phaseRunning && !d.canVerifyPeers() {
		s.Phase, s.Message = phaseFailed, "Tailnet Lock is on, but the control server has not sent its signing keys"
	}
	if s.Phase == phaseRunning {
		d.discoKeyPublished.Wait()
		d.announced.Do(d.announce)
		s.Port = d.server.Sys().MagicSock.Get().LocalPort()
	}
	if key := d.server.AuthKey; key != "" {
		s.Message = strings.ReplaceAll(s.Message, key, "[key]") // a server's error may contain the key
	}
	d.emit(event{Event: eventStatus, Device: d.id, Status: &s})
}
