package main

import (
	"net/netip"
	"slices"

	_ "tailscale.com/feature/relayserver"
	"tailscale.com/ipn"
)

// setRelay makes the device a peer relay until it stops, and returns whether it listens.
func (d *device) setRelay(port uint16, endpoints []netip.AddrPort) (bool, error) {
	prefs := d.backend.Prefs()
	if current, isSet := prefs.RelayServerPort().GetOk(); !isSet || current != port || !slices.Equal(prefs.RelayServerStaticEndpoints().AsSlice(), endpoints) {
		_, err := d.backend.EditPrefs(&ipn.MaskedPrefs{
			Prefs:              ipn.Prefs{RelayServerPort: &port, RelayServerStaticEndpoints: endpoints},
			RelayServerPortSet: true, RelayServerStaticEndpointsSet: true,
		})
		if err != nil {
			return false, err
		}
	}
	client, err := d.server.LocalClient()
	if err != nil {
		return false, err
	}
	server, err := client.DebugPeerRelaySessions(d.ctx)
	return err == nil && server.UDPPort != nil, err
}
