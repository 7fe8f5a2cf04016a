package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"tailscale.com/ipn"
	"tailscale.com/tailcfg"
)

const probeTimeout = 5 * time.Second

var errNotRunning = errors.New("the device is not running")

// serveRequests answers one request on each connection.
func serveRequests(listener net.Listener, find func(deviceID) *device) {
	for {
		proxy, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors
			continue
		}
		go func() {
			defer proxy.Close()
			var r request
			if json.NewDecoder(proxy).Decode(&r) != nil {
				return
			}
			if r.Kind == requestReaches {
				reply(proxy, isReachable(r.URL), nil)
			} else if r.Kind == requestWhoReaches {
				reply(proxy, whoReaches(r.Targets, r.Names, find), nil)
			} else if d := find(r.Device); d != nil && r.Kind == requestSession {
				reply(proxy, nil, d.recordSession(r, proxy))
			} else if d != nil {
				value, err := d.handleRequest(r)
				reply(proxy, value, err)
			} else {
				reply(proxy, nil, errNotRunning)
			}
		}()
	}
}

func reply(proxy io.Writer, value any, failure error) {
	outcome := map[string]any{"Ok": value}
	if failure != nil {
		outcome = map[string]any{"Err": failure.Error()}
	}
	json.NewEncoder(proxy).Encode(outcome) // fails only if the proxy has stopped waiting
}

func (d *device) handleRequest(r request) (any, error) {
	switch r.Kind {
	case requestResolve:
		return d.resolveAll(r.Names), nil
	case requestExitNode:
		return d.setExitNode(r.Names)
	case requestWhoIs:
		return d.whoIs(r.Address, r.Dialed)
	case requestConnected:
		return d.server.Sys().HealthTracker.Get().GetInPollNetMap(), nil
	case requestPeers:
		return d.activePeers()
	case requestCertificate:
		return d.certificate(r.Service, r.AccountKey, r.Renew)
	case requestRenewalTime:
		return renewalTime(d.ctx, r.Chain)
	case requestHasHTTPS:
		return d.certificateDomain(r.Service) != "", nil
	case requestServices:
		return nil, d.setServices(r.Services, r.Active)
	case requestApproved:
		d.dropServiceAddresses()
		return d.approvedServices(), nil
	case requestFunnel:
		return nil, d.setFunnel(r.Ports)
	case requestRoutes:
		return d.setRoutes(r.Routes, r.App)
	case requestRelay:
		return d.setRelay(r.Port, r.Endpoints)
	case requestEvent:
		return nil, d.recordEvent(r)
	default:
		return nil, fmt.Errorf("unknown request %q", r.Kind)
	}
}

// isReachable requests the control server's public key, which is also a device's first request. Each probe
// opens a new connection, as a new device would.
func isReachable(controlURL string) bool {
	client := http.Client{Timeout: probeTimeout, Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}}
	response, err := client.Get(fmt.Sprintf("%s/key?v=%d", cmp.Or(controlURL, ipn.DefaultControlURL), tailcfg.CurrentCapabilityVersion))
	if err != nil {
		return false
	}
	response.Body.Close()
	return response.StatusCode == http.StatusOK
}

// whoIs has the capabilities for the dialed address. For a Tailscale Service, that is not the device's own.
func (d *device) whoIs(address, dialed netip.AddrPort) (caller, error) {
	node, user, found := d.backend.WhoIs("", address)
	if !found {
		return caller{}, errors.New("no peer has that address")
	}
	return caller{
		Login:        user.LoginName,
		Name:         user.DisplayName,
		Picture:      user.ProfilePicURL,
		Device:       strings.TrimSuffix(node.Name(), "."),
		Tags:         node.Tags().AsSlice(),
		Addresses:    addressesOf(node),
		Capabilities: d.backend.PeerCapsForIP(address.Addr(), dialed.Addr()),
	}, nil
}

func addressesOf(node tailcfg.NodeView) (all []netip.Addr) {
	for _, prefix := range node.Addresses().All() {
		all = append(all, prefix.Addr())
	}
	return all
}
