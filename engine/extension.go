package main

import (
	"fmt"

	"tailscale.com/control/controlclient"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnext"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/types/logger"
)

// extension is how a device gets the parts that tsnet does not export. Tailscale makes one while each device starts.
type extension struct{ device *device }

func init() {
	ipnext.RegisterExtension(extension{}.Name(), func(_ logger.Logf, safe ipnext.SafeBackend) (ipnext.Extension, error) {
		link, isDevice := safe.Sys().Tun.Get().Unwrap().(inbound)
		backend, isLocal := safe.(*ipnlocal.LocalBackend)
		if !isDevice || !isLocal {
			return nil, fmt.Errorf("a %T is not the backend of a device", safe)
		}
		link.device.backend = backend
		return extension{link.device}, nil
	})
}

func (extension) Name() string    { return "tailport" }
func (extension) Shutdown() error { return nil }

func (e extension) Init(host ipnext.Host) error {
	e.device.backend.Sys().Tun.Get().PeerAPIPort = e.device.peerAPIPortOf
	host.Hooks().NewControlClient.Add(func(client controlclient.Client, _ ipn.LoginProfileView) (cleanup func()) {
		e.device.control.Store(client)
		cleanup, _ = inspectControlResponses(client, e.device.server.ControlURL, e.device.filterMap) // a failure only costs memory
		return cleanup
	})
	return nil
}
