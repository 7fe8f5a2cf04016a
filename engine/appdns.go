package main

import (
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"tailscale.com/net/netutil"
	"tailscale.com/util/dnsname"
	"tailscale.com/wgengine/filter"
)

// Clients send their queries for an app's domains to the connector's peer API, as DNS over HTTP.

const (
	appQueryTimeout = 5 * time.Second
	maxQueryBytes   = 4 << 10
)

// peerAPIPortOf tells Tailscale which port its packet filter leaves open.
func (d *device) peerAPIPortOf(address netip.Addr) (uint16, bool) {
	if d.isAppConnector.Load() && d.isOwnAddress.Load()(address) {
		return peerAPIPort, true
	}
	return d.backend.GetPeerAPIPort(address)
}

func (d *device) serveAppDNS(client netip.AddrPort, conn net.Conn) {
	handler := http.NewServeMux()
	handler.HandleFunc("POST /dns-query", func(w http.ResponseWriter, r *http.Request) { d.answerQuery(client, w, r) })
	server := http.Server{
		Handler:     http.TimeoutHandler(http.MaxBytesHandler(handler, maxQueryBytes), appQueryTimeout, ""),
		ReadTimeout: appQueryTimeout, IdleTimeout: time.Minute, MaxHeaderBytes: maxQueryBytes,
	}
	server.Serve(netutil.NewOneConnListener(conn, nil))
}

// mayUseApps is Tailscale's rule. For each client of an app, the control server opens port 53 of 0.0.0.0.
func (d *device) mayUseApps(client netip.Addr) bool {
	probes := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	rules := d.server.Sys().Tun.Get().GetFilter()
	return rules != nil && slices.ContainsFunc(probes, func(probe netip.Addr) bool { return rules.CheckTCP(client, probe, 53) == filter.Accept })
}

// answerQuery answers once the routes are advertised.
func (d *device) answerQuery(client netip.AddrPort, w http.ResponseWriter, r *http.Request) {
	if !d.mayUseApps(client.Addr()) {
		http.Error(w, "the tailnet's policy gives you no app of this connector", http.StatusForbidden)
		return
	}
	query, err := io.ReadAll(r.Body)
	var reply []byte
	if err == nil {
		reply, err = d.server.Sys().DNSManager.Get().Resolver().HandlePeerDNSQuery(r.Context(), query, client, d.isNearApp)
	}
	var message dnsmessage.Message
	if err == nil && message.Unpack(reply) == nil {
		d.routes.Lock()
		d.routes.observe(message)
		err = d.publishRoutes()
		d.routes.Unlock()
	}
	if err != nil {
		http.Error(w, "the query has failed", http.StatusBadGateway)
		return
	}
	w.Header().Set("Content-Type", "application/dns-message")
	w.Write(reply)
}

// isNearApp keeps the cluster's own names private. Split DNS also brings the names under each domain.
func (d *device) isNearApp(name string) bool {
	name = strings.TrimSuffix(strings.ToLower(name), ".")
	d.routes.Lock()
	defer d.routes.Unlock()
	return slices.ContainsFunc(d.routes.domains, func(domain string) bool {
		domain = strings.TrimPrefix(domain, "*.")
		return name == domain || dnsname.HasSuffix(name, domain)
	})
}

// observe learns an answer's addresses, if a name in its chain of aliases is an app's.
func (a *appConnector) observe(message dnsmessage.Message) {
	var app string
	for _, record := range message.Answers {
		if name := strings.TrimSuffix(strings.ToLower(record.Header.Name.String()), "."); app == "" && a.matches(name) {
			app = name
		}
	}
	for _, record := range message.Answers {
		if address := addressIn(record); address.IsValid() && app != "" {
			a.learn(learntRoute{netip.PrefixFrom(address, address.BitLen()), app})
		}
	}
}
