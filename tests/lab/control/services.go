package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/util/rands"
)

// Tailscale Services: their API, the question to a node which ones it advertises, and the choice of a host.

type service struct {
	Name        tailcfg.ServiceName `json:"name"`
	Addrs       []netip.Addr        `json:"addrs"`
	DisplayName string              `json:"displayName,omitempty"`
	Comment     string              `json:"comment,omitempty"`
	Annotations map[string]string   `json:"annotations,omitempty"`
	Ports       []string            `json:"ports"`
	Tags        []string            `json:"tags,omitempty"`

	approved map[*node]bool
	// untold has the nodes that learn of their approval only when they advertise the Service after a pause, and since
	// when each has not advertised it.
	untold map[*node]time.Time
	host   *node // gets all clients
}

func (s *service) dnsName() string {
	return s.Name.WithoutPrefix() + "." + domain
}

func (t *tailnet) allServices() []*service {
	return slices.SortedFunc(maps.Values(t.services), func(a, b *service) int { return cmp.Compare(a.Name, b.Name) })
}

// routeServices serves the reference's path, and the older one that Tailscale's Go client uses.
func (t *tailnet) routeServices(route func(method, path, scope string, handle func(v2Call))) {
	withService := func(handle func(v2Call, *service)) func(v2Call) {
		return func(c v2Call) {
			if s := t.services[tailcfg.ServiceName(c.request.PathValue("name"))]; s != nil {
				handle(c, s)
			} else {
				fail(c, http.StatusNotFound, "service not found")
			}
		}
	}
	for _, path := range []string{"/tailnet/{tailnet}/services", "/tailnet/{tailnet}/vip-services"} {
		route("GET", path, "services", func(c v2Call) { writeJSON(c, http.StatusOK, object{"vipServices": t.allServices()}) })
		route("GET", path+"/{name}", "services", withService(func(c v2Call, s *service) { writeJSON(c, http.StatusOK, s) }))
		route("PUT", path+"/{name}", "services", t.putService)
		route("DELETE", path+"/{name}", "services", withService(func(_ v2Call, s *service) {
			delete(t.services, s.Name)
			t.markChanged(t.allNodes()...)
		}))
		route("GET", path+"/{name}/devices", "services", withService(t.listServiceHosts))
		route("GET", path+"/{name}/device/{id}/approved", "services", withService(func(c v2Call, s *service) {
			t.withDevice(func(c v2Call, n *node) {
				isAutomatic := t.settings.AutoApproveServices
				writeJSON(c, http.StatusOK, object{"approved": s.approved[n] || isAutomatic, "autoApproved": isAutomatic})
			})(c)
		}))
		route("POST", path+"/{name}/device/{id}/approved", "services", withService(func(c v2Call, s *service) {
			t.withDevice(func(c v2Call, n *node) {
				var body struct{ Approved bool }
				if c.decode(&body) {
					if body.Approved && !s.approved[n] {
						s.untold[n] = time.Now()
					}
					s.approved[n] = body.Approved
					t.markChanged(n)
					writeJSON(c, http.StatusOK, object{"approved": body.Approved, "autoApproved": false})
				}
			})(c)
		}))
	}
}

func (t *tailnet) putService(c v2Call) {
	next := &service{approved: map[*node]bool{}, untold: map[*node]time.Time{}}
	old := t.services[tailcfg.ServiceName(c.request.PathValue("name"))]
	switch {
	case !c.decode(next) || !t.mayAssign(c, next.Tags):
	case next.Name.Validate() != nil || string(next.Name) != c.request.PathValue("name"):
		fail(c, http.StatusBadRequest, "invalid service name")
	case t.nodeByName(next.Name.WithoutPrefix()) != nil:
		fail(c, http.StatusBadRequest, fmt.Sprintf("name %q is already taken by a device", next.Name.WithoutPrefix()))
	case old != nil && len(next.Addrs) != 2:
		fail(c, http.StatusBadRequest, "when updating a service, addrs must contain 2 elements")
	case old == nil && len(next.Addrs) > 1:
		fail(c, http.StatusBadRequest, "a new service can have only an IPv4 address")
	case old == nil && len(next.Addrs) == 1 && slices.ContainsFunc(t.allServices(), func(s *service) bool { return s.Addrs[0] == next.Addrs[0] }):
		fail(c, http.StatusBadRequest, "the address is in use")
	default:
		if old == nil && len(next.Addrs) == 1 {
			next.Addrs = append(next.Addrs, tsaddr.Tailscale4To6(next.Addrs[0]))
		} else if old == nil {
			t.lastService++
			v4 := netip.AddrFrom4([4]byte{100, 80, byte(t.lastService >> 8), byte(t.lastService)})
			next.Addrs = []netip.Addr{v4, tsaddr.Tailscale4To6(v4)}
		} else {
			next.Addrs, next.approved, next.untold, next.host = old.Addrs, old.approved, old.untold, old.host
		}
		t.services[next.Name] = next
		t.markChanged(t.allNodes()...)
		writeJSON(c, http.StatusOK, next)
	}
}

func (t *tailnet) listServiceHosts(c v2Call, s *service) {
	hosts := []object{}
	for _, n := range t.allNodes() {
		if n.services[s.Name] != nil {
			level := map[bool]string{true: "approved:manual", false: "not-approved"}[s.approved[n] || t.mayHost(n, s)]
			state := map[bool]string{true: "ready", false: "draining"}[n.services[s.Name].Active]
			hosts = append(hosts, object{"stableNodeID": t.stableID(n), "approvalLevel": level, "configured": state})
		}
	}
	writeJSON(c, http.StatusOK, object{"hosts": hosts})
}

// mayHost reports whether a node is tagged and approved, and has configured the Service.
func (t *tailnet) mayHost(n *node, s *service) bool {
	_, isUntold := s.untold[n]
	return len(n.tags) > 0 && n.services[s.Name] != nil && (s.approved[n] && !isUntold || t.settings.AutoApproveServices)
}

// electHosts keeps a Service on its host while that is online and active. It returns the nodes that this changes.
func (t *tailnet) electHosts() (changed []*node) {
	for _, s := range t.services {
		canHost := func(n *node) bool {
			return n != nil && t.nodes[n.id] == n && t.mayHost(n, s) && n.services[s.Name].Active && n.online()
		}
		if canHost(s.host) {
			continue
		}
		if next := t.findNode(canHost); next != s.host {
			changed, s.host = append(changed, s.host, next), next
		}
	}
	return slices.DeleteFunc(changed, func(n *node) bool { return n == nil })
}

func (t *tailnet) serviceAddresses(n *node) (hosted []netip.Prefix) {
	for _, s := range t.allServices() {
		if s.host == n {
			hosted = append(hosted, netip.PrefixFrom(s.Addrs[0], 32), netip.PrefixFrom(s.Addrs[1], 128))
		}
	}
	return hosted
}

// describeServices tells every node the Services' names, and a host their addresses.
func (t *tailnet) describeServices(update *tailcfg.MapResponse, self *node) {
	approved := tailcfg.ServiceIPMappings{}
	for _, s := range t.allServices() {
		for _, address := range s.Addrs {
			update.DNSConfig.ExtraRecords = append(update.DNSConfig.ExtraRecords, tailcfg.DNSRecord{Name: s.dnsName(), Value: address.String()})
		}
		if t.mayHost(self, s) {
			approved[s.Name] = s.Addrs
			if t.settings.Certificates {
				update.DNSConfig.CertDomains = append(update.DNSConfig.CertDomains, s.dnsName())
			}
		}
	}
	if len(approved) > 0 {
		value, _ := json.Marshal(approved) // names and addresses cannot fail
		update.Node.CapMap[tailcfg.NodeAttrServiceHost] = []tailcfg.RawMessage{tailcfg.RawMessage(value)}
	}
}

// askForServices returns the request to send, if the node has announced another hash than that of its last answer.
func askForServices(s *stream) *tailcfg.PingRequest {
	hash := s.node.hostinfo.ServicesHash
	if hash == s.node.servicesHash || hash == s.askedFor && s.answers == s.node.answers {
		return nil
	}
	s.askedFor, s.answers = hash, s.node.answers
	payload := "GET /vip-services HTTP/1.1\r\nHost: c2n\r\n\r\n"
	return &tailcfg.PingRequest{URL: "https://unused/c2n/" + rands.HexString(16), Types: "c2n", Payload: []byte(payload)}
}

func (t *tailnet) recordServices(w http.ResponseWriter, r *http.Request, machine key.MachinePublic) {
	var answer tailcfg.C2NVIPServicesResponse
	response, err := http.ReadResponse(bufio.NewReader(r.Body), nil)
	if err != nil || json.NewDecoder(response.Body).Decode(&answer) != nil {
		http.Error(w, "malformed answer", http.StatusBadRequest)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.findNode(func(n *node) bool { return n.machine == machine }); n != nil {
		before := n.services
		n.services, n.servicesHash = map[tailcfg.ServiceName]*tailcfg.VIPService{}, answer.ServicesHash
		for _, advertised := range answer.VIPServices {
			n.services[advertised.Name] = advertised
		}
		for _, s := range t.services {
			s.noteAdvertising(n, before[s.Name] != nil && before[s.Name].Active)
		}
		n.answers++
		t.markChanged(n)
	}
}

// noteAdvertising is the fault that tailscale/tailscale#18821 reports of the hosted service.
func (s *service) noteAdvertising(n *node, wasActive bool) {
	since, isUntold := s.untold[n]
	switch isActive := n.services[s.Name] != nil && n.services[s.Name].Active; {
	case isUntold && wasActive:
		s.untold[n] = time.Now()
	case isUntold && isActive && time.Since(since) > time.Second:
		delete(s.untold, n)
	}
}

func (t *tailnet) hasService(label string) bool {
	return t.services[tailcfg.ServiceName("svc:"+strings.ToLower(label))] != nil
}
