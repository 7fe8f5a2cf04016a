package main

import (
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"tailscale.com/ipn"
	"tailscale.com/tailcfg"
	"tailscale.com/types/appctype"
	"tailscale.com/util/dnsname"
)

// Tailscale's own app connector advertises every address of an answer, has no limit, and cannot forget one route. So it
// never sees an answer (appdns.go), and this file learns in its place.

const (
	appConnectorsAttribute = "tailscale.com/app-connectors"
	learntKey              = "tailport/learnt-routes"
	// tailscaleLearntSuffix ends the key under which an adopted device has its routes.
	tailscaleLearntSuffix = "||_routeInfo"
)

type learntRoute struct {
	Route netip.Prefix `json:"route"`
	Name  string       `json:"name,omitempty"` // empty for a route of the tailnet's policy
}

// appConnector holds a router's routes. Its settings are nil unless it learns.
type appConnector struct {
	sync.Mutex
	settings *appSettings
	fixed    []netip.Prefix
	learnt   []learntRoute // the least recently answered comes first
	domains  []string
	refused  netip.Prefix
}

// takeLearnt returns the saved routes, and removes Tailscale's own list from the state.
func takeLearnt(state map[string][]byte) (learnt []learntRoute) {
	json.Unmarshal(state[learntKey], &learnt) // what cannot be read is learnt again
	maps.DeleteFunc(state, func(key string, value []byte) bool {
		var adopted appctype.RouteInfo
		if !strings.HasSuffix(key, tailscaleLearntSuffix) || json.Unmarshal(value, &adopted) != nil {
			return false
		}
		for name, addresses := range adopted.Domains {
			for _, address := range addresses {
				learnt = append(learnt, learntRoute{netip.PrefixFrom(address, address.BitLen()), name})
			}
		}
		return true
	})
	return learnt
}

// matches reports whether a name is one of the domains, or is under one of their wildcards.
func (a *appConnector) matches(name string) bool {
	return slices.ContainsFunc(a.domains, func(domain string) bool {
		parent, isWildcard := strings.CutPrefix(domain, "*.")
		return name == domain || isWildcard && dnsname.HasSuffix(name, parent)
	})
}

// learn makes a route the most recent one. At the limit, the least recent route of a name goes.
func (a *appConnector) learn(next learntRoute) {
	covers := func(route netip.Prefix) bool {
		return route.Bits() <= next.Route.Bits() && route.Contains(next.Route.Addr())
	}
	isCoveredByPolicy := next.Name != "" && slices.ContainsFunc(a.learnt, func(old learntRoute) bool { return old.Name == "" && covers(old.Route) })
	if slices.ContainsFunc(a.settings.Never, next.Route.Overlaps) {
		a.refused = next.Route
		return
	} else if isCoveredByPolicy || slices.ContainsFunc(a.fixed, covers) {
		return
	}
	a.learnt = append(slices.DeleteFunc(a.learnt, func(old learntRoute) bool { return old.Route == next.Route }), next)
	if len(a.learnt) > a.settings.Limit {
		oldest := max(0, slices.IndexFunc(a.learnt, func(old learntRoute) bool { return old.Name != "" }))
		a.learnt = slices.Delete(a.learnt, oldest, oldest+1)
	}
}

// follow applies the apps that the tailnet's policy gives to this device.
func (a *appConnector) follow(self tailcfg.NodeView) error {
	apps, err := tailcfg.UnmarshalNodeCapViewJSON[appctype.AppConnectorAttr](self.CapMap(), appConnectorsAttribute)
	if err != nil {
		return err
	}
	var routes []netip.Prefix
	a.domains = nil
	for _, app := range apps {
		if slices.ContainsFunc(app.Connectors, func(tag string) bool { return tag == "*" || slices.Contains(self.Tags().AsSlice(), tag) }) {
			for _, domain := range app.Domains {
				a.domains = append(a.domains, strings.TrimSuffix(strings.ToLower(domain), "."))
			}
			for _, route := range app.Routes {
				routes = append(routes, route.Masked())
			}
		}
	}
	a.learnt = slices.DeleteFunc(a.learnt, func(old learntRoute) bool { return old.Name == "" || !a.matches(old.Name) })
	for _, route := range routes {
		a.learn(learntRoute{Route: route})
	}
	return nil
}

// configure also applies the settings to the routes that are learnt already.
func (a *appConnector) configure(fixed []netip.Prefix, settings *appSettings) {
	known := a.learnt
	isNew := a.settings == nil || !slices.Equal(a.fixed, fixed)
	a.fixed, a.settings = fixed, settings
	if settings == nil {
		a.learnt, a.domains = nil, nil
	} else if isNew {
		a.learnt = nil
		for _, route := range known {
			a.learn(route)
		}
	}
}

// publishRoutes advertises the routes, and saves the learnt ones with the identity. The caller holds the lock.
func (d *device) publishRoutes() error {
	a, prefs := &d.routes, d.backend.Prefs()
	learnt := slices.SortedFunc(slices.Values(a.learnt), func(a, b learntRoute) int { return a.Route.Compare(b.Route) })
	routes := slices.Clone(a.fixed)
	for _, one := range learnt {
		routes = append(routes, one.Route)
	}
	wanted := ipn.AppConnectorPrefs{Advertise: a.settings != nil}
	if slices.Equal(prefs.AdvertiseRoutes().AsSlice(), routes) && prefs.AppConnector() == wanted {
		return nil
	}
	var saved []byte
	if len(learnt) > 0 {
		saved, _ = json.Marshal(a.learnt) // it has only prefixes and strings
	}
	d.store.WriteState(learntKey, saved)
	_, err := d.backend.EditPrefs(&ipn.MaskedPrefs{
		Prefs:              ipn.Prefs{AdvertiseRoutes: routes, AppConnector: wanted},
		AdvertiseRoutesSet: true, AppConnectorSet: true,
	})
	return err
}
