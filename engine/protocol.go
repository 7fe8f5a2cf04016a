package main

import (
	"encoding/json"
	"io"
	"net/netip"
	"strconv"
	"sync"

	"tailscale.com/tailcfg"
)

// Commands and events are JSON, one per line. src/proxy/engine/protocol.rs is the other end. Both programs
// ship in one image, so the format has no version.

// deviceID identifies one run of a device. The proxy never reuses an id.
type deviceID uint64

const (
	opStart     = "start"
	opListen    = "listen"    // replaces the set of open ports
	opAdvertise = "advertise" // replaces the static endpoints
	opHide      = "hide"      // replaces the peers that no device needs to know
	opLogout    = "logout"
	opStop      = "stop"
	opHeartbeat = "heartbeat" // the engine exits unless the next heartbeat comes in time
)

type command struct {
	Op          string            `json:"op"`
	Device      deviceID          `json:"device"`
	Hostname    string            `json:"hostname"`
	ControlURL  string            `json:"controlUrl"`
	AuthKey     string            `json:"authKey"`
	State       map[string][]byte `json:"state"`
	TCP         portRanges        `json:"tcp"`
	UDP         portRanges        `json:"udp"`
	Peers       []peerName        `json:"peers"`
	Opening     []uint16          `json:"opening"`
	Paused      bool              `json:"paused"`
	Port        uint16            `json:"port"` // for WireGuard; 0 means any port
	Endpoints   []netip.AddrPort  `json:"endpoints"`
	RecentPeers []netip.Addr      `json:"recentPeers"`
	Routes      []netip.Prefix    `json:"routes"`
	App         *appSettings      `json:"app"`
	IsRelay     bool              `json:"isRelay"`
	ValidMillis int64             `json:"validMillis"`
}

const (
	eventState   = "state" // the whole store, to be saved
	eventStatus  = "status"
	eventStopped = "stopped"
	eventAlive   = "alive"  // the answer to a heartbeat
	eventFull    = "full"   // a connection was refused for lack of memory
	eventMemory  = "memory" // sent in every report period, if the container has a limit
)

type event struct {
	Event  string            `json:"event"`
	Device deviceID          `json:"device"`
	State  map[string][]byte `json:"state,omitempty"`
	Status *status           `json:"status,omitempty"`
	// Available is how many more bytes the container may use.
	Available int64 `json:"available,omitempty"`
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
	Tags      []string     `json:"tags,omitempty"`
	Port      uint16       `json:"port,omitempty"` // tsnet silently binds another port if the requested one is in use
	NoRelay   bool         `json:"noRelay,omitempty"`
	// Shortage is set while the device waits for memory.
	Shortage *shortage `json:"shortage,omitempty"`
}

// shortage is what the proxy needs to recommend a sufficient memory limit.
type shortage struct {
	LimitBytes int64 `json:"limitBytes"`
	Peers      int64 `json:"peers"`
	HostBytes  int64 `json:"hostBytes"` // the memory for one host with this many peers
}

// connectionID identifies a TCP connection or a UDP session. The engine assigns odd ids, and the proxy even
// ids.
type connectionID uint64

const (
	opForward = "forward" // forwards a client's connection to the attached socket
	opDial    = "dial"    // connects to a peer, and forwards the attached socket to it
	opCut     = "cut"     // refuses a connection, or resets both of its sides
)

// connectionCommand is one message from the proxy on the connections socket.
type connectionCommand struct {
	Op       string         `json:"op"`
	ID       connectionID   `json:"id"`
	Device   deviceID       `json:"device"`
	Protocol string         `json:"protocol"`
	Address  netip.AddrPort `json:"address"`
	Greeting []uint8        `json:"greeting"` // for the socket, once the dial has succeeded
}

const (
	eventOpened    = "opened"    // a client has connected, and waits for opForward or opCut
	eventConnected = "connected" // an opDial has succeeded
	eventActive    = "active"    // the connection has had traffic since its last event
	eventClosed    = "closed"    // the last event of every connection
)

// connectionEvent is one line of a message to the proxy on the connections socket.
type connectionEvent struct {
	Event string
	ID    connectionID
	// For eventOpened.
	Device         deviceID
	Protocol       string
	Client, Dialed netip.AddrPort
	Funnel         bool // the client is on the internet
	Routed         bool // Dialed is not an address of the device
	Ping           bool // the session carries echo requests, and Client's port is their id
	// The total bytes received from the tailnet, and sent to it.
	Received, Sent int64
	Error          string // why an opDial failed
}

// appendTo avoids encoding/json, whose deep calls would grow the stack of every connection's goroutine.
func (e *connectionEvent) appendTo(message []byte) []byte {
	message = append(append(message, `{"notice":"`...), e.Event...)
	message = strconv.AppendUint(append(message, `","id":`...), uint64(e.ID), 10)
	if e.Event == eventOpened {
		message = strconv.AppendUint(append(message, `,"device":`...), uint64(e.Device), 10)
		message = strconv.AppendBool(append(message, `,"funnel":`...), e.Funnel)
		message = strconv.AppendBool(append(message, `,"routed":`...), e.Routed)
		message = strconv.AppendBool(append(message, `,"ping":`...), e.Ping)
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
	requestFunnel      = "funnel"   // replaces the set of ports that are open to the internet
	requestRoutes      = "routes"   // replaces the advertised routes
	requestExitNode    = "exitNode" // replaces the exit node
	requestServices    = "services" // replaces the Tailscale Services
	requestRelay       = "relay"    // replaces the peer relay's port and endpoints
	requestEvent       = "event"
	requestSession     = "session" // its first reply is followed by the session's bytes, and a second reply
	requestApproved    = "approved"
	requestRenewalTime = "renewalTime"
	requestHasHTTPS    = "hasHttps"
	requestReaches     = "reaches"    // it has no device
	requestWhoReaches  = "whoReaches" // each target has its device
)

// request is the one message that the proxy sends on each connection to the requests socket. The reply is
// {"Ok": ...} or {"Err": "..."}.
type request struct {
	Kind      string              `json:"ask"`
	Device    deviceID            `json:"device"`
	Address   netip.AddrPort      `json:"address"`
	Dialed    netip.AddrPort      `json:"dialed"`
	Names     []string            `json:"names"`
	URL       string              `json:"url"`
	Targets   []target            `json:"targets"`
	Ports     []uint16            `json:"ports"`
	Routes    []netip.Prefix      `json:"routes"`
	Service   string              `json:"service"`
	Services  map[string]*service `json:"services"` // by name, without "svc:"
	Active    bool                `json:"active"`
	App       *appSettings        `json:"app"`
	Port      uint16              `json:"port"`
	Endpoints []netip.AddrPort    `json:"endpoints"`
	Recorders []netip.AddrPort    `json:"recorders"`
	Session   execSession         `json:"session"`
	Method    string              `json:"method"`
	UserAgent string              `json:"userAgent"`
	Body      []byte              `json:"body"`
	// AccountKey is the ACME account for a device that has none yet, in PEM.
	AccountKey string `json:"accountKey"`
	Renew      bool   `json:"renew"`
	Chain      string `json:"chain"`
}

// service is a Tailscale Service, and its open ports.
type service struct {
	Addresses []netip.Addr `json:"addresses"`
	TCP       portRanges   `json:"tcp"`
	UDP       portRanges   `json:"udp"`
	Active    bool         `json:"active"`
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

// routing is what the control server tells a router.
type routing struct {
	Approved []netip.Prefix      `json:"approved"`
	SplitDNS map[string][]string `json:"splitDns"` // the name servers of each domain
	Learning *learning           `json:"learning"`
}

// appSettings say which routes an app connector may learn.
type appSettings struct {
	Limit int            `json:"limit"`
	Never []netip.Prefix `json:"never"`
}

type learning struct {
	Domains int    `json:"domains"`
	Routes  int    `json:"routes"`
	Waiting int    `json:"waiting"`
	Refused string `json:"refused,omitempty"` // the last route that was in Never
}

// execSession is a kubectl exec or attach.
type execSession struct {
	Kind        string `json:"kind"`
	Namespace   string `json:"namespace"`
	Pod         string `json:"pod"`
	Container   string `json:"container"`
	Command     string `json:"command"`
	HasTerminal bool   `json:"hasTerminal"`
	IsSPDY      bool   `json:"isSpdy"`
}

type caller struct {
	Login        string             `json:"login"`
	Name         string             `json:"name"`
	Picture      string             `json:"picture"`
	Device       string             `json:"device"`
	Tags         []string           `json:"tags,omitempty"`
	Addresses    []netip.Addr       `json:"addresses,omitempty"`
	Capabilities tailcfg.PeerCapMap `json:"capabilities,omitempty"`
}

// order has one of its fields set. There is no order if the control server issues no certificates.
type order struct {
	Issued      *certificate `json:"issued,omitempty"`
	RateLimited *rateLimit   `json:"rateLimited,omitempty"`
}

type certificate struct {
	Chain string `json:"chain"`
	Key   string `json:"key"`
}

type rateLimit struct {
	Message string `json:"message"`
	Seconds int    `json:"seconds"` // 0 if the authority did not say
}

func newEmitter(w io.Writer) func(event) {
	var mu sync.Mutex
	encoder := json.NewEncoder(w)
	return func(e event) {
		mu.Lock()
		defer mu.Unlock()
		// A write fails only if the proxy has exited, and then the engine exits too.
		_ = encoder.Encode(e)
	}
}
