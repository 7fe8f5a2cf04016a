package main

import (
	"encoding/json"
	"io"
	"net/netip"
	"strconv"
	"sync"

	"tailscale.com/tailcfg"
)

// Commands and events are JSON, one to a line. src/proxy/engine/protocol.rs is
// the other end. Both ship in one image, so the format has no version.

// deviceID names one run of a device. The proxy never uses one twice.
type deviceID uint64

const (
	opStart     = "start"
	opListen    = "listen"    // replaces the set of open ports
	opAdvertise = "advertise" // replaces the static endpoints
	opLogout    = "logout"
	opStop      = "stop"
	opHeartbeat = "heartbeat" // the engine exits unless another comes in time
)

type command struct {
	Op          string            `json:"op"`
	Device      deviceID          `json:"device"`
	Hostname    string            `json:"hostname"`
	ControlURL  string            `json:"controlUrl"`
	AuthKey     string            `json:"authKey"`
	State       map[string][]byte `json:"state"`
	TCP         []uint16          `json:"tcp"`
	UDP         []uint16          `json:"udp"`
	Port        uint16            `json:"port"` // for WireGuard; 0 is any
	Endpoints   []netip.AddrPort  `json:"endpoints"`
	RecentPeers []netip.Addr      `json:"recentPeers"`
	ValidMillis int64             `json:"validMillis"`
}

const (
	eventState   = "state" // the whole store, to be saved
	eventStatus  = "status"
	eventStopped = "stopped"
	eventAlive   = "alive" // the answer to a heartbeat
	eventFull    = "full"  // a connection was refused for lack of memory
)

type event struct {
	Event  string            `json:"event"`
	Device deviceID          `json:"device"`
	State  map[string][]byte `json:"state,omitempty"`
	Status *status           `json:"status,omitempty"`
}

type phase string

const (
	phaseStarting       phase = "Starting"
	phaseRunning        phase = "Running"
	phaseRefused        phase = "Refused"
	phaseNeedsApproval  phase = "NeedsApproval"
	phaseNeedsSignature phase = "NeedsSignature"
	phaseLoggedOut      phase = "LoggedOut"
	phaseFailed         phase = "Failed"
)

type status struct {
	Phase     phase        `json:"phase"`
	Message   string       `json:"message,omitempty"`
	ID        string       `json:"id,omitempty"`
	DNSName   string       `json:"dnsName,omitempty"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
	Port      uint16       `json:"port,omitempty"` // tsnet silently binds another if the one asked for is taken
	// Shortage is set while the device waits for memory.
	Shortage *shortage `json:"shortage,omitempty"`
}

// shortage is what the proxy needs to work out a memory limit that would do.
type shortage struct {
	LimitBytes int64 `json:"limitBytes"`
	Peers      int64 `json:"peers"`
	HostBytes  int64 `json:"hostBytes"` // for one host with so many peers
}

// connectionID names a TCP connection or a UDP session. The engine's are odd, and the proxy's even.
type connectionID uint64

const (
	opForward = "forward" // joins a connection that the engine has opened to the attached socket
	opDial    = "dial"    // joins the attached socket to a new connection to a peer
	opCut     = "cut"     // refuses a connection, or resets both of its sides
)

// connectionCommand is one message from the proxy on the socket for connections.
type connectionCommand struct {
	Op       string         `json:"op"`
	ID       connectionID   `json:"id"`
	Device   deviceID       `json:"device"`
	Protocol string         `json:"protocol"`
	Address  netip.AddrPort `json:"address"`
}

const (
	eventOpened    = "opened"    // a client has connected, and waits for opForward or opCut
	eventConnected = "connected" // an opDial has succeeded
	eventActive    = "active"    // the connection has had traffic since the last notice
	eventClosed    = "closed"    // the last notice of every connection
)

// connectionEvent is one line of a message to the proxy on the socket for connections.
type connectionEvent struct {
	Event string
	ID    connectionID
	// For eventOpened.
	Device         deviceID
	Protocol       string
	Client, Dialed netip.AddrPort
	// All bytes from and to the tailnet so far.
	Received, Sent int64
	Error          string // why an opDial failed
}

// appendTo does without encoding/json, whose calls are so deep that each connection's stack would have to grow.
func (e *connectionEvent) appendTo(message []byte) []byte {
	message = append(append(message, `{"notice":"`...), e.Event...)
	message = strconv.AppendUint(append(message, `","id":`...), uint64(e.ID), 10)
	if e.Event == eventOpened {
		message = strconv.AppendUint(append(message, `,"device":`...), uint64(e.Device), 10)
		message = append(append(message, `,"protocol":"`...), e.Protocol...)
		message = e.Client.AppendTo(append(message, `","client":"`...))
		message = e.Dialed.AppendTo(append(message, `","dialed":"`...))
		return append(message, "\"}\n"...)
	}
	message = strconv.AppendInt(append(message, `,"received":`...), e.Received, 10)
	message = strconv.AppendInt(append(message, `,"sent":`...), e.Sent, 10)
	if e.Error != "" {
		quoted, _ := json.Marshal(e.Error) // a string cannot fail
		message = append(append(message, `,"error":`...), quoted...)
	}
	return append(message, "}\n"...)
}

const (
	requestResolve     = "resolve"
	requestWhoIs       = "whoIs"
	requestConnected   = "connected"
	requestPeers       = "peers"
	requestCertificate = "certificate"
	requestReaches     = "reaches" // the only one that names no device
)

// request is all that the proxy sends on a connection to the socket for requests. The reply is {"Ok": ...} or {"Err": "..."}.
type request struct {
	Kind    string         `json:"ask"`
	Device  deviceID       `json:"device"`
	Address netip.AddrPort `json:"address"`
	Names   []string       `json:"names"`
	URL     string         `json:"url"`
}

type peer struct {
	Address netip.Addr `json:"address"`
	DNSName string     `json:"dnsName,omitempty"`
}

type peers struct {
	Direct    int          `json:"direct"`
	Relayed   int          `json:"relayed"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

type caller struct {
	Login  string               `json:"login"`
	Device string               `json:"device"`
	Tags   []string             `json:"tags,omitempty"`
	Grants []tailcfg.RawMessage `json:"grants,omitempty"`
}

type certificate struct {
	Chain string `json:"chain"`
	Key   string `json:"key"`
}

func newEmitter(w io.Writer) func(event) {
	var mu sync.Mutex
	encoder := json.NewEncoder(w)
	return func(e event) {
		mu.Lock()
		defer mu.Unlock()
		// A write fails only when the proxy is gone, which also ends the commands.
		_ = encoder.Encode(e)
	}
}
