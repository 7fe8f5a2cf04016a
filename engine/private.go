package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"reflect"
	"sync"
	"syscall"
	"time"
	"unsafe"

	wireguard "github.com/tailscale/wireguard-go/device"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
	"tailscale.com/control/controlclient"
	"tailscale.com/control/ts2021"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/net/packet"
	"tailscale.com/syncs"
	"tailscale.com/tsnet"
	"tailscale.com/tstime/mono"
	"tailscale.com/types/key"
)

// Every use of a private field of Tailscale or netstack is in this file. These fields are not a stable API,
// so each field's type is checked, and private_test.go fails if an upgrade moves a field.

// field finds a private field by its path. It needs unsafe because reflect gives no access to private
// fields.
func field[T any](object any, failure *error, path ...string) *T {
	value := reflect.ValueOf(object)
	for _, name := range path {
		if value = reflect.Indirect(value); value.Kind() != reflect.Struct {
			value = reflect.Value{}
			break
		}
		value = value.FieldByName(name)
	}
	if !value.CanAddr() || value.Type() != reflect.TypeFor[T]() {
		*failure = errors.Join(*failure, fmt.Errorf("%T has no field %v of type %v", object, path, reflect.TypeFor[T]()))
		return new(T)
	}
	return (*T)(unsafe.Pointer(value.UnsafeAddr()))
}

// internals are the parts of a started device that tsnet does not export.
type internals struct {
	// wireguard lists the peers that have a session, and can drop a handshake that got no answer.
	wireguard *wireguard.Device
	// stack is where TCP options are set.
	stack *stack.Stack
	// dispatcher delivers the packets that tsnet would drop.
	dispatcher stack.NetworkDispatcher
	// isOwnAddress changes together with netstack's addresses. The public status would lag behind them.
	isOwnAddress *syncs.AtomicValue[func(netip.Addr) bool]
	// subnetFlows counts netstack's flows for each routed destination. subnetFlowsMu guards it.
	subnetFlows   *map[netip.Addr]int
	subnetFlowsMu *sync.Mutex
}

// netstackInterface is the id of netstack's only interface.
const netstackInterface = 1

// dropSubnetAddresses removes the routed destinations that netstack has added to its interface.
func (i *internals) dropSubnetAddresses() {
	i.subnetFlowsMu.Lock()
	defer i.subnetFlowsMu.Unlock()
	for address, flows := range *i.subnetFlows {
		if flows > 0 && !i.isOwnAddress.Load()(address) {
			i.stack.RemoveAddress(netstackInterface, tcpip.AddrFromSlice(address.AsSlice()))
		}
	}
	*i.subnetFlows = map[netip.Addr]int{} // a cleared map would keep its size
}

func internalsOf(server *tsnet.Server) (parts internals, err error) {
	parts = internals{
		wireguard:  *field[*wireguard.Device](server.Sys().Engine.Get(), &err, "wgdev"),
		stack:      *field[*stack.Stack](server, &err, "netstack", "ipstack"),
		dispatcher: *field[stack.NetworkDispatcher](server, &err, "netstack", "linkEP", "dispatcher"),

		isOwnAddress:  field[syncs.AtomicValue[func(netip.Addr) bool]](server, &err, "netstack", "atomicIsLocalIPFunc"),
		subnetFlows:   field[map[netip.Addr]int](server, &err, "netstack", "connsOpenBySubnetIP"),
		subnetFlowsMu: field[sync.Mutex](server, &err, "netstack", "mu"),
	}
	return parts, err
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// inspectControlResponses lets inspect change what the control server tells a client that has not started yet.
func inspectControlResponses(client controlclient.Client, serverURL string, inspect func(*http.Response)) (cleanup func(), err error) {
	auto, isAuto := client.(*controlclient.Auto)
	if !isAuto {
		return nil, fmt.Errorf("the control client is a %T", client)
	}
	server, err := url.Parse(cmp.Or(serverURL, ipn.DefaultControlURL))
	if err != nil {
		return nil, err
	}
	direct := auto.DirectForTest()
	lock, noise := field[syncs.Mutex](direct, &err, "mu"), field[*ts2021.Client](direct, &err, "noiseClient")
	if err != nil {
		return nil, err
	}
	swap := func(next *ts2021.Client) (last *ts2021.Client) {
		lock.Lock()
		defer lock.Unlock()
		last, *noise = *noise, next
		return last
	}
	// Tailscale makes its Noise client at the first request, if it has none. A cancelled request is enough for that.
	var real *ts2021.Client
	var realMu sync.Mutex
	wrapper := new(ts2021.Client)
	wrapper.Client = &http.Client{Transport: transportFunc(func(request *http.Request) (*http.Response, error) {
		if request.URL.Host == "" { // the wrapper has no host of its own, which a request for a certificate uses
			request = request.Clone(request.Context())
			request.URL.Host = server.Hostname()
		}
		realMu.Lock()
		if real == nil {
			cancelled, cancel := context.WithCancel(request.Context())
			cancel()
			swap(nil)
			direct.DoNoiseRequest((&http.Request{URL: request.URL, Header: http.Header{}}).WithContext(cancelled))
			real = swap(wrapper)
		}
		current := real
		realMu.Unlock()
		if current == nil {
			return nil, errors.New("there is no connection to the control server")
		}
		response, err := current.Transport.RoundTrip(request)
		if err == nil {
			inspect(response)
		}
		return response, err
	})}
	swap(wrapper)
	return func() {
		realMu.Lock()
		defer realMu.Unlock()
		if real != nil {
			real.Close()
		}
	}, nil
}

// peerAPIPort is the port that Tailscale advertises when the peer API has no socket of the kernel.
const peerAPIPort = 1

// peerAPIListenConfig adjusts how Tailscale opens the peer API's socket.
//
//go:linkname peerAPIListenConfig tailscale.com/ipn/ipnlocal.initListenConfig
var peerAPIListenConfig func(config *net.ListenConfig, address netip.Addr, interfaceIndex int) error

// Each device would listen on all of the pod's addresses. If that fails, it listens only on the tailnet.
func init() {
	peerAPIListenConfig = func(config *net.ListenConfig, _ netip.Addr, _ int) error {
		config.Control = func(string, string, syscall.RawConn) error { return errors.ErrUnsupported }
		return nil
	}
}

// setPeerAPI sets whether peers can reach the peer API. While they cannot, its port is like any other.
func setPeerAPI(backend *ipnlocal.LocalBackend, isOpen bool) (err error) {
	ports := map[netip.Addr]int{}
	if isOpen {
		for _, address := range backend.StatusWithoutPeers().TailscaleIPs {
			ports[address] = peerAPIPort
		}
	}
	field[syncs.AtomicValue[map[netip.Addr]int]](backend, &err, "peerAPIPorts").Store(ports)
	return err
}

// endpointOf returns the netstack endpoint that gonet hides. The engine needs it to send resets, to set
// keepalive and buffer sizes, and to wait for data without holding a buffer.
func endpointOf(conn net.Conn) (endpoint tcpip.Endpoint, events *waiter.Queue, err error) {
	endpoint, events = *field[tcpip.Endpoint](conn, &err, "ep"), *field[*waiter.Queue](conn, &err, "wq")
	return endpoint, events, err
}

// setSlowStartLimit sets the congestion window, in packets, at which slow start ends. netstack has no option for it.
func setSlowStartLimit(endpoint tcpip.Endpoint, packets int) (err error) {
	connection, isTCP := endpoint.(*tcp.Endpoint)
	if !isTCP {
		return fmt.Errorf("a %T has no slow start", endpoint)
	}
	connection.LockUser()
	defer connection.UnlockUser()
	*field[int](connection, &err, "snd", "Ssthresh") = packets
	return err
}

// path is how a device reaches one peer.
type path struct {
	address  netip.Addr
	lastSent time.Time
	isDirect bool
}

// pathTo reads the path to one peer. The public status API can only list the paths to all peers.
func pathTo(server *tsnet.Server, peer key.NodePublic) (path, error) {
	endpoint, err := server.Sys().MagicSock.Get().ParseEndpoint(peer.UntypedHexString())
	if err != nil {
		return path{}, nil // the peer has left the tailnet
	}
	lock := field[syncs.Mutex](endpoint, &err, "mu")
	lock.Lock()
	defer lock.Unlock()
	hasAddress := field[netip.AddrPort](endpoint, &err, "bestAddr", "ap").IsValid()
	isPeerRelay := field[packet.VirtualNetworkID](endpoint, &err, "bestAddr", "vni").IsSet()
	isConfirmed := field[mono.Time](endpoint, &err, "trustBestAddrUntil").After(mono.Now())
	found := path{
		address:  *field[netip.Addr](endpoint, &err, "nodeAddr"),
		lastSent: field[mono.Time](endpoint, &err, "lastSendExt").WallTime(),
		isDirect: hasAddress && isConfirmed && !isPeerRelay,
	}
	return found, err
}
