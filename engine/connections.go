package main

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// reportPeriod is how often a connection's byte counts are sent to the proxy.
	reportPeriod = 500 * time.Millisecond
	// flushBytes is the size at which a batch of events is sent. The proxy's read buffer is twice as large.
	flushBytes      = 16 << 10
	eventBatchDelay = 10 * time.Millisecond
	dialTimeout     = 10 * time.Second
	noSocket        = -1
)

// connections are the open TCP connections and UDP sessions of all devices. The proxy accepts or refuses
// each connection, and passes the socket to forward it to.
type connections struct {
	proxy  *proxySocket
	poller *poller

	mu      sync.Mutex
	open    map[connectionID]*connection
	next    connectionID
	pending []connectionEvent
}

type connection struct {
	id     connectionID
	table  *connections
	ctx    context.Context // ends when the connection must be reset
	cancel context.CancelFunc
	// socketFromProxy holds the socket until the connection's goroutine takes it.
	socketFromProxy chan int

	received, sent atomic.Int64
	isActive       atomic.Bool
	// check is called in every report period, if it is set.
	check atomic.Pointer[func(now time.Time)]
}

func newConnections(proxy *proxySocket) (*connections, error) {
	sockets, err := newPoller()
	return &connections{proxy: proxy, poller: sockets, open: map[connectionID]*connection{}, next: 1}, err
}

// add registers a connection. If id is 0, it assigns the next odd id.
func (t *connections) add(device context.Context, id connectionID) *connection {
	c := &connection{id: id, table: t, socketFromProxy: make(chan int, 1)}
	c.ctx, c.cancel = context.WithCancel(device)
	t.mu.Lock()
	defer t.mu.Unlock()
	if id == 0 {
		c.id = t.next
		t.next += 2
	}
	t.open[c.id] = c
	return c
}

// reportClient tells the proxy about a new client. Call awaitSocket for the proxy's decision.
func (d *device) reportClient(opened connectionEvent) *connection {
	c := d.connections.add(d.ctx, 0)
	opened.Event, opened.ID, opened.Device = eventOpened, c.id, d.id
	c.table.send(opened)
	return c
}

// awaitSocket returns noSocket if the connection is refused. Otherwise the caller must close the socket.
func (c *connection) awaitSocket() int {
	select {
	case socket := <-c.socketFromProxy:
		return socket
	case <-c.ctx.Done():
		return noSocket
	}
}

func (c *connection) count(total *atomic.Int64, bytes int) {
	total.Add(int64(bytes))
	c.isActive.Store(true)
}

func (c *connection) byteCounts(kind string) connectionEvent {
	return connectionEvent{Event: kind, ID: c.id, Received: c.received.Load(), Sent: c.sent.Load()}
}

// finish must be called once for every connection.
func (c *connection) finish(failure error) {
	c.cancel()
	c.table.mu.Lock()
	delete(c.table.open, c.id)
	c.table.mu.Unlock()
	select {
	case socket := <-c.socketFromProxy:
		unix.Close(socket)
	default:
	}
	last := c.byteCounts(eventClosed)
	if failure != nil {
		last.Error = failure.Error()
	}
	c.table.sendBatched(last)
}

// sendBatched collects events for a moment, so that the proxy does not wake up for each event.
func (t *connections) sendBatched(e connectionEvent) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pending = append(t.pending, e); len(t.pending) == 1 {
		time.AfterFunc(eventBatchDelay, func() {
			t.mu.Lock()
			events := t.pending
			t.pending = nil
			t.mu.Unlock()
			t.send(events...)
		})
	}
}

func (t *connections) send(events ...connectionEvent) {
	message := make([]byte, 0, 256)
	for i, e := range events {
		if message = e.appendTo(message); len(message) >= flushBytes || i == len(events)-1 {
			t.proxy.send(message)
			message = message[:0]
		}
	}
}

// monitor reports each connection's traffic and runs its check. It never returns.
func (t *connections) monitor(period time.Duration) {
	for now := range time.Tick(period) {
		t.mu.Lock()
		open := slices.Collect(maps.Values(t.open))
		t.mu.Unlock()
		var events []connectionEvent
		for _, c := range open {
			if c.isActive.Swap(false) {
				events = append(events, c.byteCounts(eventActive))
			}
			if check := c.check.Load(); check != nil {
				(*check)(now)
			}
		}
		t.send(events...)
	}
}

// handleCommands starts running the proxy's connection commands.
func (t *connections) handleCommands(find func(deviceID) *device) error {
	return t.proxy.receive(func(message []byte, socket int) {
		var cmd connectionCommand
		if err := json.Unmarshal(message, &cmd); err == nil && cmd.Op == opDial {
			t.startDial(find(cmd.Device), cmd, socket)
		} else if (err != nil || !t.deliverSocket(cmd.ID, socket)) && socket != noSocket {
			unix.Close(socket)
		}
	})
}

// deliverSocket gives a connection its socket, and reports whether the connection took it. noSocket cancels
// the connection: either the command was opCut, or the engine had no free descriptor to receive the socket.
func (t *connections) deliverSocket(id connectionID, socket int) (taken bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.open[id]
	if c == nil {
		return false
	}
	if socket == noSocket {
		c.cancel()
		return false
	}
	select {
	case c.socketFromProxy <- socket:
		return true
	default:
		return false
	}
}

func (t *connections) startDial(d *device, cmd connectionCommand, socket int) {
	if socket == noSocket {
		t.send(connectionEvent{Event: eventClosed, ID: cmd.ID, Error: "the proxy has too many open files"})
		return
	} else if d == nil {
		unix.Close(socket)
		t.send(connectionEvent{Event: eventClosed, ID: cmd.ID, Error: errNotRunning.Error()})
		return
	}
	c := t.add(d.ctx, cmd.ID)
	c.socketFromProxy <- socket
	go func() {
		conn, err := d.dial(c.ctx, cmd.Protocol, cmd.Address)
		if err != nil {
			c.finish(err)
			return
		}
		if len(cmd.Greeting) > 0 {
			unix.Write(socket, cmd.Greeting) // it fits, and the relay notices a failure
		}
		t.send(connectionEvent{Event: eventConnected, ID: c.id})
		if cmd.Protocol == "UDP" {
			relayUDP(c, conn)
		} else {
			d.relayTCP(c, conn)
		}
	}()
}

// dial uses netstack directly, because tsnet's Dial would fall back to the pod's network and DNS.
func (d *device) dial(ctx context.Context, protocol string, address netip.AddrPort) (net.Conn, error) {
	if !d.acceptsConnections() || !d.onTailnet(address.Addr()) {
		return nil, errors.New("the address is not on the tailnet")
	}
	if !d.admit(admissionTimeout) {
		return nil, errors.New("the proxy is at its memory limit; raise it, or add replicas")
	}
	open := d.server.Sys().Dialer.Get().NetstackDialTCP
	if protocol == "UDP" {
		open = d.server.Sys().Dialer.Get().NetstackDialUDP
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := open(ctx, address)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("no answer; the device is offline, or the tailnet's access rules deny the port")
	}
	return conn, err
}
