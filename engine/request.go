package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
)

const (
	dialDeadline        = 10 * time.Second
	certificateDeadline = 2 * time.Minute
)

// serveRequests answers one request on each connection, with one frame each way.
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
			if readRequest(proxy, &r) != nil {
				return
			}
			if d := find(r.Device); d != nil && d.started.Load() {
				d.answer(r, proxy)
			} else {
				reply(proxy, nil, errors.New("the device is not running"))
			}
		}()
	}
}

func readRequest(proxy io.Reader, r *request) error {
	var length uint32
	if err := binary.Read(proxy, binary.BigEndian, &length); err != nil {
		return err
	}
	payload, err := io.ReadAll(io.LimitReader(proxy, int64(length)))
	if err != nil {
		return err
	}
	return json.Unmarshal(payload, r)
}

func reply(proxy io.Writer, value any, failure error) error {
	outcome := map[string]any{"Ok": value}
	if failure != nil {
		outcome = map[string]any{"Err": failure.Error()}
	}
	payload, err := json.Marshal(outcome)
	if err != nil {
		return err
	}
	return writeFrame(proxy, payload)
}

func (d *device) answer(r request, proxy net.Conn) {
	var value any
	var err error
	switch r.Ask {
	case askDial:
		d.dial(r, proxy)
		return
	case askResolve:
		value, err = d.resolve(r.Names)
	case askWhoIs:
		value, err = d.whoIs(r.Address)
	case askConnected:
		value = d.server.Sys().HealthTracker.Get().GetInPollNetMap()
	case askPeers:
		value, err = d.countPeers()
	case askCertificate:
		value, err = d.certificate()
	default:
		err = fmt.Errorf("no request %q", r.Ask)
	}
	reply(proxy, value, err)
}

// onTailnet reports whether a peer, or a subnet route that was accepted, has the address.
func (d *device) onTailnet(address netip.Addr) bool {
	return d.server.Sys().Dialer.Get().UseNetstackForIP(address)
}

// dial goes straight to netstack. tsnet's own Dial would fall back to the pod's network and DNS.
func (d *device) dial(r request, proxy net.Conn) {
	if !d.onTailnet(r.Address.Addr()) {
		reply(proxy, nil, errors.New("the address is not on the tailnet"))
		return
	}
	if !d.admit() {
		reply(proxy, nil, errors.New("the proxy is at its memory limit; raise it, or add replicas"))
		return
	}
	open := d.server.Sys().Dialer.Get().NetstackDialTCP
	if r.Protocol == "UDP" {
		open = d.server.Sys().Dialer.Get().NetstackDialUDP
	}
	ctx, cancel := context.WithTimeout(d.ctx, dialDeadline)
	defer cancel()
	conn, err := open(ctx, r.Address)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("no answer; the device is offline, or the tailnet's access rules deny the port")
	}
	if err != nil {
		reply(proxy, nil, err)
		return
	}
	connect := func() (net.Conn, error) { return proxy, reply(proxy, nil, nil) }
	if r.Protocol == "UDP" {
		d.relayUDP(conn, connect)
	} else {
		d.relayTCP(conn, connect)
	}
}

func (d *device) statusWithPeers() (*ipnstate.Status, error) {
	client, err := d.server.LocalClient()
	if err != nil {
		return nil, err
	}
	return client.Status(d.ctx)
}

// countPeers counts those that have had traffic lately.
func (d *device) countPeers() (count peers, err error) {
	now, err := d.statusWithPeers()
	if err != nil {
		return count, err
	}
	for _, p := range now.Peer {
		if p.Active && p.CurAddr != "" {
			count.Direct++
		} else if p.Active {
			count.Relayed++
		}
		if p.Active && len(p.TailscaleIPs) > 0 {
			count.Addresses = append(count.Addresses, p.TailscaleIPs[0])
		}
	}
	return count, nil
}

// resolve looks names up among the peers alone. Those that it does not find are left out.
func (d *device) resolve(names []string) (map[string]peer, error) {
	now, err := d.statusWithPeers()
	if err != nil {
		return nil, err
	}
	known := peersByName(now)
	found := map[string]peer{}
	for _, name := range names {
		if address, err := netip.ParseAddr(name); err == nil && d.onTailnet(address) {
			found[name] = peer{Address: address}
		} else if p, ok := known[name]; ok {
			found[name] = p
		}
	}
	return found, nil
}

// peersByName gives a short name only to the tailnet's own devices, and not to those shared into it.
func peersByName(now *ipnstate.Status) map[string]peer {
	known := map[string]peer{}
	for _, p := range now.Peer {
		if len(p.TailscaleIPs) == 0 {
			continue
		}
		name := strings.ToLower(strings.TrimSuffix(p.DNSName, "."))
		entry := peer{Address: p.TailscaleIPs[0], DNSName: name}
		known[name] = entry
		known[strings.TrimSuffix(name, "."+strings.ToLower(now.MagicDNSSuffix))] = entry
	}
	return known
}

func (d *device) whoIs(address netip.AddrPort) (caller, error) {
	client, err := d.server.LocalClient()
	if err != nil {
		return caller{}, err
	}
	who, err := client.WhoIs(d.ctx, address.String())
	if err != nil {
		return caller{}, err
	}
	return caller{
		Login:  who.UserProfile.LoginName,
		Device: strings.TrimSuffix(who.Node.Name, "."),
		Tags:   who.Node.Tags,
		Grants: who.CapMap[tailcfg.PeerCapabilityKubernetes],
	}, nil
}

// certificate is the tailnet's own for the device. Tailscale orders, stores and renews it.
func (d *device) certificate() (certificate, error) {
	domains := d.server.CertDomains()
	if len(domains) == 0 {
		return certificate{}, errors.New("the control server issues no certificates")
	}
	client, err := d.server.LocalClient()
	if err != nil {
		return certificate{}, err
	}
	ctx, cancel := context.WithTimeout(d.ctx, certificateDeadline)
	defer cancel()
	chain, key, err := client.CertPair(ctx, domains[0])
	return certificate{Chain: string(chain), Key: string(key)}, err
}
