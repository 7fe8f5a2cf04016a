// Command tailport-engine runs many tailnet devices in one process for its parent, `tailport proxy`. It
// knows nothing about Kubernetes or backends. It reads commands on standard input, writes events to standard
// output, and forwards the tailnet's connections to sockets that the proxy passes to it. protocol.go has the
// formats.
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
	hidden       *hiddenPeers
}

func main() {
	s := settings{hidden: new(hiddenPeers)}
	flag.StringVar(&s.dir, "dir", "", "scratch directory")
	flag.StringVar(&s.socket, "socket", "", "Unix socket on which the proxy accepts or refuses connections")
	flag.StringVar(&s.requests, "requests", "", "Unix socket on which to serve the proxy's requests")
	flag.BoolVar(&s.acceptRoutes, "accept-routes", false, "use the tailnet's subnet routes")
	flag.DurationVar(&s.keepalive, "keepalive", 2*time.Minute, "keepalive period; a client or backend that is silent for two periods is dropped")
	flag.BoolVar(&s.verbose, "verbose", false, "print Tailscale's own log")
	flag.Parse()
	log.SetFlags(0)
	if s.dir == "" || s.socket == "" || s.requests == "" {
		log.Fatal("tailport-engine is started by `tailport proxy`, which sets -dir, -socket and -requests")
	}
	if !s.verbose {
		log.SetOutput(io.Discard) // Tailscale's packages write to the default logger
	}
	// Tailscale would bind its sockets to the default interface, to keep their packets out of its tun
	// device. The engine has no tun device, and a node may have several networks.
	netns.SetEnabled(false)
	if envknob.NoLogsNoSupport() {
		logtail.Disable() // otherwise each device still writes and compresses a log, only to drop it
	}
	// Each device would keep up to 4 MiB of its peers' path changes, for a debug page that the engine does not serve.
	envknob.Setenv("TS_DEBUG_MAGICSOCK_RING_BUFFER_MAX_SIZE_BYTES", "1")
	setTimerSlack()
	membership, _ := os.ReadFile("/proc/self/cgroup")
	b, pod := newBudget(), findContainer("/sys/fs/cgroup", string(membership))
	b.measure(pod, readHeap()) // the first device needs a measurement to start
	go manageMemory(b, pod)
	go manageThreads(b)
	if err := serve(s, b, os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// serve handles commands until the input ends, then stops every device.
func serve(s settings, b *budget, commands io.Reader, events io.Writer) error {
	emit := newEmitter(events)
	devices := map[deviceID]*device{}
	var devicesMu sync.Mutex // held to change devices, and to read it from other goroutines
	os.Remove(s.requests)    // left by an earlier run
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
	proxy, err := dialProxy(s.socket)
	if err != nil {
		return err
	}
	table, err := newConnections(proxy)
	if err != nil {
		return err
	}
	if err := table.handleCommands(findStarted); err != nil {
		return err
	}
	go b.report(emit)
	go table.monitor(min(reportPeriod, s.keepalive/8))

	var running sync.WaitGroup
	defer func() {
		for _, d := range devices {
			d.stop()
		}
		running.Wait()
	}()

	// A frozen proxy cannot stop its devices, and other replicas will soon start them. So the engine exits.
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
		case c.Op == opHide:
			s.hidden.replace(c.Peers)
		case c.Op == opStart && !known:
			d = newDevice(s, b, table, c, emit)
			devicesMu.Lock()
			devices[c.Device] = d
			devicesMu.Unlock()
			running.Go(d.run)
		case c.Op == opListen && known:
			d.listen(c)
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
			return fmt.Errorf("command %q is not valid for device %d", c.Op, c.Device)
		}
	}
}
