// Command tailport-engine holds many tailnet devices in one process on behalf
// of `tailport proxy`, its parent. It knows nothing of Kubernetes or backends:
// it takes commands on standard input, reports on standard output, and passes
// every accepted connection to a Unix socket. protocol.go has the formats.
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
	"os"
	"sync"
	"time"
)

// settings apply to every device.
type settings struct {
	dir       string
	socket    string
	keepalive time.Duration
	verbose   bool
}

func main() {
	var s settings
	flag.StringVar(&s.dir, "dir", "", "scratch directory")
	flag.StringVar(&s.socket, "socket", "", "Unix socket that takes the accepted connections")
	flag.DurationVar(&s.keepalive, "keepalive", 2*time.Minute, "silence after which a client is probed")
	flag.BoolVar(&s.verbose, "verbose", false, "print Tailscale's own log")
	flag.Parse()
	log.SetFlags(0)
	if s.dir == "" || s.socket == "" {
		log.Fatal("tailport-engine is started by `tailport proxy`, which sets -dir and -socket")
	}
	if !s.verbose {
		log.SetOutput(io.Discard) // Tailscale's packages write to the default logger
	}
	if err := serve(s, os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// serve obeys commands until they end, then stops every device.
func serve(s settings, commands io.Reader, events io.Writer) error {
	emit := newEmitter(events)
	devices := map[deviceID]*device{}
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
		case c.Op == opStart && !known:
			d = newDevice(s, c, emit)
			devices[c.Device] = d
			running.Go(d.run)
		case c.Op == opListen && known:
			d.listen(c.TCP, c.UDP)
		case c.Op == opLogout && known:
			d.requestLogout()
		case c.Op == opStop && known:
			d.stop()
			delete(devices, c.Device)
		default:
			return fmt.Errorf("command %q does not fit device %d", c.Op, c.Device)
		}
	}
}
