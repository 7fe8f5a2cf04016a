package main

import (
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/dnstype"
)

// Subnet routes, exit nodes and split DNS.

func (n *node) serves(route netip.Prefix) bool {
	return slices.Contains(n.hostinfo.RoutableIPs, route) && slices.Contains(n.approvedRoutes, route)
}

// activeRoutes are the routes for which clients are sent to n. Of several routers, the oldest that is online gets a
// subnet. Each client chooses its own exit node.
func (t *tailnet) activeRoutes(n *node) (subnets, exit []netip.Prefix) {
	for _, route := range n.hostinfo.RoutableIPs {
		isBetter := func(other *node) bool {
			return other.serves(route) && (other.online() && !n.online() || other.online() == n.online() && other.id < n.id)
		}
		if n.serves(route) && tsaddr.IsExitRoute(route) {
			exit = append(exit, route)
		} else if n.serves(route) && t.findNode(isBetter) == nil {
			subnets = append(subnets, route)
		}
	}
	return subnets, exit
}

// routers are the nodes whose routes a change of another node may move.
func (t *tailnet) routers() (found []*node) {
	for _, n := range t.nodes {
		if len(n.approvedRoutes) > 0 {
			found = append(found, n)
		}
	}
	return found
}

func (t *tailnet) approveRoutes(r *http.Request, n *node) bool {
	var body struct{ Routes []netip.Prefix }
	if !readJSON(r, &body) {
		return false
	}
	n.approvedRoutes = body.Routes
	t.markChanged(n)
	return true
}

// noteRoutes takes the approval from each route that a node withdraws, as for one that a policy approved in the past.
func (t *tailnet) noteRoutes(n *node, advertised []netip.Prefix) {
	if t.settings.WithdrawalRevokes {
		n.approvedRoutes = slices.DeleteFunc(n.approvedRoutes, func(route netip.Prefix) bool {
			return slices.Contains(n.hostinfo.RoutableIPs, route) && !slices.Contains(advertised, route)
		})
	}
	for _, route := range advertised {
		if t.settings.AutoApproveRoutes && !slices.Contains(n.approvedRoutes, route) {
			n.approvedRoutes = append(n.approvedRoutes, route)
		}
	}
}

func prefixes(all []netip.Prefix) []netip.Prefix {
	return append([]netip.Prefix{}, all...)
}

func routesV2(n *node) object {
	return object{"advertisedRoutes": prefixes(n.hostinfo.RoutableIPs), "enabledRoutes": prefixes(n.approvedRoutes)}
}

func (t *tailnet) deviceWithFields(c v2Call, n *node) object {
	device := t.deviceV2(n)
	if c.request.FormValue("fields") == "all" {
		maps.Copy(device, routesV2(n))
	}
	return device
}

func (t *tailnet) getDevice(c v2Call, n *node) {
	writeJSON(c, http.StatusOK, t.deviceWithFields(c, n))
}

func (t *tailnet) setDeviceRoutes(c v2Call, n *node) {
	if t.approveRoutes(c.request, n) {
		writeJSON(c, http.StatusOK, routesV2(n))
	} else {
		fail(c, http.StatusBadRequest, "invalid routes")
	}
}

// serveSplitDNS merges for a PATCH, and replaces every domain for a PUT. A null removes a domain.
func (t *tailnet) serveSplitDNS(c v2Call) {
	if c.request.Method != http.MethodGet {
		var changes map[string][]string
		if !c.decode(&changes) {
			return
		}
		if c.request.Method == http.MethodPut {
			clear(t.settings.SplitDNS)
		}
		maps.Copy(t.settings.SplitDNS, changes)
		maps.DeleteFunc(t.settings.SplitDNS, func(_ string, servers []string) bool { return servers == nil })
		t.markChanged(t.allNodes()...)
	}
	writeJSON(c, http.StatusOK, t.settings.SplitDNS)
}

func (t *tailnet) dnsRoutes() map[string][]*dnstype.Resolver {
	routes := map[string][]*dnstype.Resolver{}
	for name, servers := range t.settings.SplitDNS {
		for _, server := range servers {
			routes[name] = append(routes[name], &dnstype.Resolver{Addr: server})
		}
	}
	for _, app := range t.settings.Apps {
		for _, domain := range app.Domains {
			routes[strings.TrimPrefix(domain, "*.")] = t.appResolvers(app.Connectors)
		}
	}
	return routes
}

// appResolvers are the peer APIs of the app connectors that have one of these tags.
func (t *tailnet) appResolvers(tags []string) (found []*dnstype.Resolver) {
	for _, n := range t.allNodes() {
		isConnector := n.hostinfo.AppConnector.EqualBool(true) && slices.ContainsFunc(n.tags, func(tag string) bool { return slices.Contains(tags, tag) })
		for _, service := range n.hostinfo.Services {
			if isConnector && service.Proto == tailcfg.PeerAPI4 {
				found = append(found, &dnstype.Resolver{Addr: fmt.Sprintf("http://%s:%d/dns-query", n.addresses()[0], service.Port)})
			}
		}
	}
	return found
}
