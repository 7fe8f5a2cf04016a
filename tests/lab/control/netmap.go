package main

import (
	"encoding/binary"
	"encoding/json"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/util/zstdframe"
)

const (
	streamKeepalive = 50 * time.Second
	// batchDelay collects a burst of changes into one update.
	batchDelay = 50 * time.Millisecond
)

func (t *tailnet) serveMap(w http.ResponseWriter, r *http.Request, machine key.MachinePublic) {
	var request tailcfg.MapRequest
	if !readJSON(r, &request) {
		http.Error(w, "malformed map request", http.StatusBadRequest)
		return
	}
	n := t.recordMapRequest(machine, request)
	if n == nil {
		http.Error(w, "node not found", http.StatusNotFound)
		return
	}
	if !request.Stream {
		return
	}
	t.countStream(n, request.DiscoKey, +1)
	defer t.countStream(n, request.DiscoKey, -1)

	s := stream{node: n}
	for {
		update, changed, deleted := t.nextUpdate(&s)
		if deleted && t.dialect == tailscale {
			return // Headscale instead keeps a deleted node's stream open, and does not tell the node
		}
		if sendUpdate(w, update, request.Compress == "zstd") != nil {
			return
		}
		select {
		case <-changed:
			time.Sleep(batchDelay)
		case <-time.After(streamKeepalive):
		case <-r.Context().Done():
			return
		}
	}
}

func (t *tailnet) recordMapRequest(machine key.MachinePublic, request tailcfg.MapRequest) *node {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.findNode(func(n *node) bool { return n.machine == machine && n.key == request.NodeKey })
	// A streaming request only reads. Clients send their changes in separate requests.
	if n != nil && !request.Stream {
		n.disco, n.endpoints = request.DiscoKey, request.Endpoints
		if request.Hostinfo != nil {
			t.noteRoutes(n, request.Hostinfo.RoutableIPs)
			n.hostinfo = request.Hostinfo
		}
		if info := n.hostinfo.NetInfo; !n.disco.IsZero() && (info == nil || info.PreferredDERP == 0) {
			t.advertisedEarly = append(t.advertisedEarly, n.name)
		}
		t.markChanged(n)
	}
	return n
}

// countStream counts a node's open streams for each client. A client's disco key is new at each start.
func (t *tailnet) countStream(n *node, client key.DiscoPublic, change int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n.streams[client] += change; n.streams[client] == 0 {
		delete(n.streams, client)
	}
	if len(n.streams) > 1 {
		t.ranTwice = append(t.ranTwice, n.name)
	}
	n.lastSeen = time.Now()
	t.markChanged(n)
}

// stream records what has been sent to one client.
type stream struct {
	node     *node
	revision int
	peers    map[tailcfg.NodeID]bool
	// The hash of the Services that were last asked for, and how often the node had answered by then.
	askedFor string
	answers  int
}

func (t *tailnet) nextUpdate(s *stream) (update tailcfg.MapResponse, changed <-chan struct{}, deleted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	deleted = t.nodes[s.node.id] != s.node
	if deleted || s.revision == t.revision {
		return tailcfg.MapResponse{KeepAlive: true}, t.changed, deleted
	}
	if s.node.revision > s.revision {
		t.describeTailnet(&update, s.node)
		t.describeServices(&update, s.node)
		update.PingRequest = askForServices(s)
	}
	peers := map[tailcfg.NodeID]bool{}
	for _, peer := range t.allNodes() {
		if !t.visible(s.node, peer) {
			continue
		}
		peers[peer.id] = true
		if s.peers == nil {
			update.Peers = append(update.Peers, t.describe(peer))
		} else if !s.peers[peer.id] || peer.revision > s.revision {
			update.PeersChanged = append(update.PeersChanged, t.describe(peer))
		}
	}
	if s.peers == nil && len(s.node.tags) > 0 {
		update.Peers = append(update.Peers, t.extraPeers()...)
	}
	for id := range s.peers {
		if !peers[id] {
			update.PeersRemoved = append(update.PeersRemoved, id)
		}
	}
	s.revision, s.peers = t.revision, peers
	update.KeepAlive = update.Node == nil && update.PeersChanged == nil && update.PeersRemoved == nil
	return update, t.changed, false
}

// visible hides tagged nodes from each other, as a typical policy does.
func (t *tailnet) visible(to, peer *node) bool {
	allowed := t.settings.TaggedPeers || len(to.tags) == 0 || len(peer.tags) == 0
	return allowed && peer != to && to.approved && peer.approved && !peer.loggedOut
}

func (t *tailnet) describeTailnet(update *tailcfg.MapResponse, self *node) {
	update.Node = t.describe(self)
	update.Domain = domain
	update.DNSConfig = &tailcfg.DNSConfig{Proxied: true, Domains: []string{domain}, Routes: t.dnsRoutes()}
	update.UserProfiles = []tailcfg.UserProfile{labUser}
	if update.PacketFilter = t.settings.PacketFilter; update.PacketFilter == nil {
		update.PacketFilter = tailcfg.FilterAllowAll
	}
	if t.settings.Certificates {
		update.DNSConfig.CertDomains = []string{self.name + "." + domain}
	}
	relay := &tailcfg.DERPNode{
		Name: "900a", RegionID: 900, InsecureForTests: true,
		HostName: t.relay.Addr().String(), IPv4: t.relay.Addr().String(), IPv6: "none",
		DERPPort: int(t.relay.Port()), STUNPort: 3478,
	}
	if t.relay.Addr().Is6() {
		relay.IPv4, relay.IPv6 = relay.IPv6, relay.IPv4
	}
	update.DERPMap = &tailcfg.DERPMap{Regions: map[int]*tailcfg.DERPRegion{
		900: {RegionID: 900, RegionCode: "lab", RegionName: "lab", Nodes: []*tailcfg.DERPNode{relay}},
	}}
	// Captive portal detection would call Tailscale's own servers.
	update.Node.CapMap = tailcfg.NodeCapMap{tailcfg.NodeAttrDisableCaptivePortalDetection: nil}
	// The lab's clients upload no logs, unlike users' laptops, so they would stop too.
	if t.settings.FlowLogs && len(self.tags) > 0 {
		update.Node.CapMap[tailcfg.CapabilityDataPlaneAuditLogs] = nil
	}
	if t.settings.Certificates {
		update.Node.CapMap[tailcfg.CapabilityHTTPS] = nil
	}
	if t.settings.Funnel {
		update.Node.CapMap[tailcfg.NodeAttrFunnel] = nil
		update.Node.CapMap[tailcfg.CapabilityFunnelPorts+"?ports=443,8443,10000"] = nil
	}
	for _, app := range t.settings.Apps {
		const attribute = "tailscale.com/app-connectors"
		value, _ := json.Marshal(app)
		update.Node.CapMap[attribute] = append(update.Node.CapMap[attribute], tailcfg.RawMessage(value))
	}
	if t.settings.CacheNetworkMaps {
		update.Node.CapMap[tailcfg.NodeAttrCacheNetworkMaps] = nil
	}
	if t.lock != nil && !t.settings.LockDenied {
		update.Node.CapMap[tailcfg.CapabilityTailnetLock] = nil
		update.TKAInfo = &tailcfg.TKAInfo{Head: t.lock.authority.Head().String()}
	}
}

func (t *tailnet) describe(n *node) *tailcfg.Node {
	described := &tailcfg.Node{
		ID: n.id, StableID: tailcfg.StableNodeID(t.stableID(n)), Name: n.name + "." + domain + ".",
		User: labUser.ID, Tags: n.tags, Cap: n.version, Created: n.created,
		Machine: n.machine, Key: n.key, DiscoKey: n.disco, Endpoints: n.endpoints,
		Hostinfo: n.hostinfo.View(), Online: new(n.online()), MachineAuthorized: n.approved,
	}
	for _, address := range n.addresses() {
		described.Addresses = append(described.Addresses, netip.PrefixFrom(address, address.BitLen()))
	}
	subnets, exit := t.activeRoutes(n)
	subnets = append(subnets, t.serviceAddresses(n)...)
	described.PrimaryRoutes, described.AllowedIPs = subnets, slices.Concat(described.Addresses, subnets, exit)
	if info := n.hostinfo.NetInfo; info != nil {
		described.HomeDERP = info.PreferredDERP
	}
	if t.lock != nil && t.settings.Signed[n.name] {
		described.KeySignature = t.lock.sign(n.key)
	}
	if n.loggedOut {
		described.KeyExpiry = n.created
	}
	return described
}

func sendUpdate(w http.ResponseWriter, update tailcfg.MapResponse, compress bool) error {
	body, err := json.Marshal(update)
	if err != nil {
		return err
	}
	if compress {
		body = zstdframe.AppendEncode(nil, body, zstdframe.FastestCompression)
	}
	if _, err := w.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)); err != nil {
		return err
	}
	return http.NewResponseController(w).Flush()
}
