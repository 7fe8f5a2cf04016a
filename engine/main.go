// Command tailport-engine holds many tailnet devices in one process on behalf
// of `tailport proxy`, its parent. It knows nothing of Kubernetes or backends:
// it takes commands on standard input, reports on standard output, and joins
// the tailnet's connections to sockets that the proxy passes to it. protocol.go
// has the formats.
//
// Build it with the tags in the file build-tags. They leave out the parts of
// Tailscale that would listen on the pod or probe its network.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"time"

	"tailscale.com/envknob"
	"tailscale.com/logtail"
	"tailscale.com/net/netns"
)

// settings apply to every device.
type settings struct {
	dir          string
	socket       string
	requests     string
	acceptRoutes bool
	keepalive    time.Duration
	verbose      bool
}

func main() {
	var s settings
	flag.StringVar(&s.dir, "dir", "", "scratch directory")
	flag.StringVar(&s.socket, "socket", "", "Unix socket on which the proxy decides about connections")
	flag.StringVar(&s.requests, "requests", "", "Unix socket on which to take requests")
	flag.BoolVar(&s.acceptRoutes, "accept-routes", false, "use the tailnet's subnet routes")
	flag.DurationVar(&s.keepalive, "keepalive", 2*time.Minute, "half the silence after which a client or backend counts as dead")
	flag.BoolVar(&s.verbose, "verbose", false, "print Tailscale's own log")
	flag.Parse()
	log.SetFlags(0)
	if s.dir == "" || s.socket == "" || s.requests == "" {
		log.Fatal("tailport-engine is started by `tailport proxy`, which sets -dir, -socket and -requests")
	}
	if !s.verbose {
		log.SetOutput(io.Discard) // Tailscale's packages write to the default logger
	}
	// Tailscale would tie its sockets to the default interface, to keep them out of a tun device. There
	// is none here, and a node may have several networks.
	netns.SetEnabled(false)
	if envknob.NoLogsNoSupport() {
		logtail.Disable() // each device would still write, compress and then drop its log
	}
	setTimerSlack()
	b, pod := newBudget(), findContainer("/sys/fs/cgroup")
	b.measure(pod, readHeap()) // before the first device asks
	go manageMemory(b, pod)
	go manageThreads(b)
	if err := serve(s, b, os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// serve obeys commands until they end, then stops every device.
func serve(s settings, b *budget, commands io.Reader, events io.Writer) error {
	emit := newEmitter(events)
	devices := map[deviceID]*device{}
	var devicesMu sync.Mutex // for changes here, and for reads elsewhere
	os.Remove(s.requests)    // an earlier run's
	listener, err := net.Listen("unix", s.requests)
	if err != nil {
		return err
	}
	defer listener.Close()
	findStarted := func(id deviceID) *device {
		devicesMu.Lock()
		defer devicesMu.Unlock()
		if d := devices[id]; d != nil && d.started.Load() {
			return d
		}
		return nil
	}
	go serveRequests(listener, findStarted)
	proxy, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: s.socket})
	if err != nil {
		return err
	}
	defer proxy.Close()
	table, err := newConnections(proxy)
	if err != nil {
		return err
	}
	go table.handleCommands(findStarted)
	go table.monitor(min(reportPeriod, s.keepalive/8))

	var running sync.WaitGroup
	defer func() {
		for _, d := range devices {
			d.stop()
		}
		running.Wait()
	}()

	// A frozen proxy cannot stop its devices, and its siblings are about to start them elsewhere.
	watchdog := time.AfterFunc(time.Hour, func() {
		fmt.Fprintln(os.Stderr, "tailport-engine: no heartbeat from the proxy")
		os.Exit(1)
	})
	decoder := json.NewDecoder(commands)
	for {
		var c command
		if err := decoder.Decode(&c); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading a command: %w", err)
		}
		d, known := devices[c.Device]
		switch {
		case c.Op == opHeartbeat:
			watchdog.Reset(time.Duration(c.ValidMillis) * time.Millisecond)
			emit(event{Event: eventAlive})
		case c.Op == opStart && !known:
			d = newDevice(s, b, table, c, emit)
			devicesMu.Lock()
			devices[c.Device] = d
			devicesMu.Unlock()
			running.Go(d.run)
		case c.Op == opListen && known:
			d.listen(c.TCP, c.UDP)
		case c.Op == opAdvertise && known:
			d.advertise(c.Endpoints)
		case c.Op == opLogout && known:
			d.requestLogout()
		case c.Op == opStop && known:
			d.stop()
			devicesMu.Lock()
			delete(devices, c.Device)
			devicesMu.Unlock()
		default:
			return fmt.Errorf("command %q does not fit device %d", c.Op, c.Device)
		}
	}
}
