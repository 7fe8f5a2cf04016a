package main

import (
	"fmt"

	"tailscale.com/ipn"
	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
)

// setExitNode takes at most one name, and returns why that device cannot be used. Other addresses then have no route.
func (d *device) setExitNode(names []string) (problem *string, err error) {
	d.wantsExitNode.Store(len(names) > 0)
	var id tailcfg.StableNodeID
	for _, name := range names {
		found, isKnown := d.backend.PeerForIP(d.resolve(names)[name].Address)
		cause := ""
		if !isKnown || found.Route.Bits() == 0 {
			cause = "is not on the tailnet, or its access rules hide it from the device's tags"
		} else if !tsaddr.ContainsExitRoutes(found.Node.AllowedIPs()) {
			cause = "offers no approved exit routes to the device's tags"
		} else if id = found.Node.StableID(); found.Node.Online().Valid() && !found.Node.Online().Get() {
			cause = "is offline"
		}
		if cause != "" {
			problem = new(fmt.Sprintf("the exit node %s %s, so connections to other addresses fail", name, cause))
		}
	}
	if d.backend.Prefs().ExitNodeID() != id {
		d.answers.forget()
		_, err = d.backend.EditPrefs(&ipn.MaskedPrefs{Prefs: ipn.Prefs{ExitNodeID: id}, ExitNodeIDSet: true})
	}
	return problem, err
}
