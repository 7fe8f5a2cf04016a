package main

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/faketime"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

const defaultKeepalive = 2 * time.Minute

// fixture is a relay between a client on a second netstack and a backend on loopback. The netstacks use a
// fake clock that only advance moves, so that a test of several minutes runs quickly.
type fixture struct {
	*testing.T
	clock      *faketime.ManualClock
	connection *connection
	peer       *tailnetConn
	client     *gonet.TCPConn
	backend    *net.TCPConn
	pathIsDown atomic.Bool
	ended      atomic.Bool
	downloaded atomic.Int64
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	r := &fixture{T: t, clock: faketime.NewManualClock()}
	r.clock.Advance(time.Hour) // netstack treats the zero time as unset
	links := [2]*channel.Endpoint{channel.New(4096, 1280, ""), channel.New(4096, 1280, "")}
	host, laptop := r.newStack(1, links[0], links[1]), r.newStack(2, links[1], links[0])
	if err := tuneTCP(host, defaultKeepalive); err != nil {
		t.Fatal(err)
	}
	address := tcpip.FullAddress{Addr: tcpip.AddrFrom4([4]byte{100, 64, 0, 1}), Port: 80}
	listener := must(gonet.ListenTCP(host, address, ipv4.ProtocolNumber))
	r.client = must(gonet.DialTCP(laptop, address, ipv4.ProtocolNumber))
	endpoint, events, err := endpointOf(must(listener.Accept()))
	if err != nil {
		t.Fatal(err)
	}

	backends := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer backends.Close()
	dialled := must(net.DialTCP("tcp", nil, backends.Addr().(*net.TCPAddr)))
	defer dialled.Close()
	dialled.SetLinger(0)
	r.backend = must(backends.AcceptTCP())
	t.Cleanup(func() { r.backend.Close() })

	r.connection = must(newConnections(nil)).add(t.Context(), 1)
	must(dialled.SyscallConn()).Control(func(socket uintptr) { r.connection.socketFromProxy <- must(unix.Dup(int(socket))) })
	r.peer = newTailnetConn(endpoint, events, &downloads{gaps: map[flow]*gaps{}})
	go relayTCP(r.connection, r.peer, newBudget(), defaultKeepalive, func() { r.ended.Store(true) })
	r.waitUntil("the relay runs", func() bool { return r.connection.check.Load() != nil })
	return r
}

func (r *fixture) newStack(number byte, link, other *channel.Endpoint) *stack.Stack {
	s := stack.New(stack.Options{
		Clock:              r.clock,
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol},
	})
	s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPRecovery(0))) // the same setting as in tsnet
	s.CreateNIC(1, link)
	address := tcpip.AddrFrom4([4]byte{100, 64, 0, number}).WithPrefix()
	s.AddProtocolAddress(1, tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: address}, stack.AddressProperties{})
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: 1}})
	go func() {
		for packet := link.ReadContext(r.Context()); packet != nil; packet = link.ReadContext(r.Context()) {
			if !r.pathIsDown.Load() {
				other.InjectInbound(ipv4.ProtocolNumber, stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: packet.ToBuffer()}))
			}
		}
	}()
	return s
}

// waitUntil waits in real time, with the netstacks' clock stopped.
func (r *fixture) waitUntil(what string, condition func() bool) {
	r.Helper()
	for start := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			r.Fatalf("timed out waiting until %s", what)
		}
	}
}

// advance moves the clock in the steps in which the engine checks its connections.
func (r *fixture) advance(period time.Duration) {
	for range period / reportPeriod {
		r.clock.Advance(reportPeriod)
		time.Sleep(200 * time.Microsecond) // lets this step's packets be delivered before the next step
		(*r.connection.check.Load())(r.clock.Now())
	}
}

func (r *fixture) download() {
	go func() {
		for chunk := make([]byte, 4096); ; {
			length, err := r.client.Read(chunk)
			if r.downloaded.Add(int64(length)); err != nil {
				return
			}
		}
	}()
}

// send writes from the backend, and waits until the relay has passed all the data to netstack.
func (r *fixture) send(bytes int) {
	total := r.connection.sent.Load() + int64(bytes)
	must(r.backend.Write(make([]byte, bytes)))
	r.waitUntil("the relay has the data", func() bool { return r.connection.sent.Load() == total })
}

func TestAfterALongPauseALostPacketIsResentWithinFiveSeconds(t *testing.T) {
	r := newFixture(t)
	const size = 900 << 10
	client, _, _ := endpointOf(r.client)
	r.send(size)
	r.send(size)
	r.waitUntil("the client's window is full", func() bool {
		r.advance(reportPeriod)
		return client.Stats().(*tcp.Stats).ReceiveErrors.ZeroRcvWindowState.Value() > 0
	})
	r.advance(10 * time.Minute)
	if r.connection.ctx.Err() != nil {
		t.Fatal("the paused download was reset")
	}

	r.pathIsDown.Store(true)
	r.download()
	r.waitUntil("the client has read what it had", func() bool {
		queued, _ := client.GetSockOptInt(tcpip.ReceiveQueueSizeOption)
		return queued == 0
	})
	r.advance(time.Second)
	r.pathIsDown.Store(false)
	before := r.downloaded.Load()
	r.advance(4 * time.Second)
	r.waitUntil("the download continues", func() bool { return r.downloaded.Load() > before })
}

func TestAConnectionSurvivesAnOutageOfTwoMinutes(t *testing.T) {
	// The worst moment is just before a keepalive probe, whenever that is due.
	for _, quiet := range []time.Duration{0, 59 * time.Second, 119 * time.Second} {
		for name, inFlight := range map[string]int{"idle": 0, "sending": 5000} {
			t.Run(name+" after "+quiet.String(), func(t *testing.T) {
				r := newFixture(t)
				r.download()
				r.advance(quiet)
				r.pathIsDown.Store(true)
				r.send(inFlight)
				r.advance(2 * time.Minute)
				r.pathIsDown.Store(false)
				r.advance(3 * time.Minute)
				r.send(1)
				r.waitUntil("all data has arrived", func() bool { return r.downloaded.Load() == int64(inFlight)+1 })
			})
		}
	}
}

func TestAVanishedClientIsDroppedAfterTwiceTheKeepalive(t *testing.T) {
	for name, inFlight := range map[string]int{"idle": 0, "sending": 5000} {
		t.Run(name, func(t *testing.T) {
			r := newFixture(t)
			r.pathIsDown.Store(true)
			r.send(inFlight)
			if r.advance(2*defaultKeepalive - 2*time.Second); r.connection.ctx.Err() != nil {
				t.Fatal("it was dropped early")
			}
			r.advance(2 * time.Second)
			r.waitUntil("the relay ends", r.ended.Load)
			if _, err := r.backend.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
				t.Fatalf("the backend got %v", err)
			}
		})
	}
}

func TestAResetWaitsForTheDataBeforeIt(t *testing.T) {
	r := newFixture(t)
	r.pathIsDown.Store(true)
	r.send(5000)
	r.backend.SetLinger(0)
	r.backend.Close()
	r.advance(10 * time.Second)
	r.pathIsDown.Store(false)
	r.waitUntil("the relay ends", func() bool {
		r.advance(reportPeriod)
		return r.ended.Load()
	})
	r.client.SetReadDeadline(time.Now().Add(20 * time.Second))
	if data, err := io.ReadAll(r.client); len(data) != 5000 || err == nil {
		t.Fatalf("the client got %d bytes, and then %v", len(data), err)
	}
}

func TestAClientsResetAfterItsFINReachesASilentBackend(t *testing.T) {
	r := newFixture(t)
	r.client.CloseWrite()
	must(io.ReadAll(r.backend))
	client, _, _ := endpointOf(r.client)
	client.Abort()
	r.waitUntil("the relay ends", r.ended.Load)
}

func TestABackendsResetAfterItsFINReachesASilentClient(t *testing.T) {
	r := newFixture(t)
	r.backend.CloseWrite()
	must(io.ReadAll(r.client))
	r.backend.SetLinger(0)
	r.backend.Close()
	r.waitUntil("the relay ends", r.ended.Load)
}

func TestAnIdleConnectionParksItsReadersAndStillCarriesDataAndItsEnd(t *testing.T) {
	r := newFixture(t)
	idle := func() {
		r.waitUntil("both readers are parked", func() bool {
			r.advance(reportPeriod)
			sockets := r.connection.table.poller
			sockets.mu.Lock()
			defer sockets.mu.Unlock()
			return r.peer.isParked() && len(sockets.readers) == 1
		})
	}
	for _, ends := range [][2]net.Conn{{r.client, r.backend}, {r.backend, r.client}} {
		idle()
		must(ends[0].Write([]byte("x")))
		must(ends[1].Read(make([]byte, 1)))
	}
	idle()
	r.connection.cancel()
	r.waitUntil("the relay ends", r.ended.Load)
}
