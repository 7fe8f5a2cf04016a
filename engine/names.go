package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/dnstype"
	"tailscale.com/util/lru"
)

// Tailscale's own resolver would fall back to the pod's DNS and network, so the device asks the tailnet's servers itself.

const (
	queryTimeout = 2 * time.Second
	// missingTTL is how long a name counts as missing, and how long an answer is kept while its server fails.
	missingTTL = 5 * time.Second
	maxAnswers = 1000
)

var viaName = regexp.MustCompile(`^(\d+-\d+-\d+-\d+)-via-(\d+)(\..+\.ts\.net)?$`)

type answer struct {
	addresses []netip.Addr
	expires   time.Time
}

type answers struct {
	mu     sync.Mutex
	byName lru.Cache[string, answer]
}

func (a *answers) forget() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.byName.Clear()
}

// get keeps an old answer while lookUp fails.
func (a *answers) get(name string, lookUp func() (answer, error)) []netip.Addr {
	a.mu.Lock()
	known := a.byName.Get(name)
	a.mu.Unlock()
	if time.Now().Before(known.expires) {
		return known.addresses
	}
	known.expires = time.Now().Add(missingTTL)
	if fresh, err := lookUp(); err == nil {
		known = fresh
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.byName.MaxEntries = maxAnswers
	a.byName.Set(name, known)
	return known.addresses
}

// resolveAll adds 4via6 names, and those of the tailnet's DNS servers, to the peers' names.
func (d *device) resolveAll(names []string) map[string]peer {
	found := d.resolve(names)
	missing := slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		_, err := netip.ParseAddr(name)
		return err == nil || strings.HasPrefix(name, servicePrefix) || found[name].Address.IsValid()
	})
	var mu sync.Mutex
	var lookups sync.WaitGroup
	for _, name := range missing {
		lookups.Go(func() {
			addresses := d.lookUpName(name)
			mu.Lock()
			defer mu.Unlock()
			if i := slices.IndexFunc(addresses, d.onTailnet); i >= 0 {
				found[name] = peer{Address: addresses[i], DNSName: name}
			}
		})
	}
	lookups.Wait()
	return found
}

func viaAddress(name string) (netip.Addr, bool) {
	parts := viaName.FindStringSubmatch(name)
	if parts == nil {
		return netip.Addr{}, false
	}
	address, _ := netip.ParseAddr(strings.ReplaceAll(parts[1], "-", "."))
	site, siteErr := strconv.ParseUint(parts[2], 10, 32)
	via, err := tsaddr.MapVia(uint32(site), netip.PrefixFrom(address, 32))
	return via.Addr(), err == nil && siteErr == nil
}

func (d *device) lookUpName(name string) []netip.Addr {
	netMap := d.backend.NetMapNoPeers()
	if address, isVia := viaAddress(name); isVia {
		return []netip.Addr{address}
	} else if netMap == nil {
		return nil
	}
	candidates := []string{name}
	if !strings.Contains(name, ".") {
		candidates = nil
		for _, domain := range netMap.DNS.Domains {
			candidates = append(candidates, name+"."+strings.Trim(domain, "."))
		}
	}
	for _, full := range candidates {
		servers := d.serversFor(full, &netMap.DNS, netMap.MagicDNSSuffix())
		if len(servers) == 0 {
			continue
		} else if addresses := d.answers.get(full, func() (answer, error) { return d.ask(servers, full) }); len(addresses) > 0 {
			return addresses
		}
	}
	return nil
}

// serversFor prefers the longest domain of the split DNS, then the exit node, and then the tailnet's own servers.
func (d *device) serversFor(name string, config *tailcfg.DNSConfig, magicSuffix string) []*dnstype.Resolver {
	for domain, hasMore := name, true; hasMore; _, domain, hasMore = strings.Cut(domain, ".") {
		for _, key := range []string{domain, domain + "."} {
			if servers, isSplit := config.Routes[key]; isSplit {
				return servers
			}
		}
		if domain == magicSuffix {
			return nil
		}
	}
	var servers []*dnstype.Resolver
	if exitNode := d.backend.Prefs().ExitNodeID(); !exitNode.IsZero() {
		d.eachPeer(func(node tailcfg.NodeView) {
			if node.StableID() != exitNode {
				return
			} else if base := d.backend.NodeBackend().PeerAPIBase(node); base != "" {
				servers = append(servers, &dnstype.Resolver{Addr: base + "/dns-query"})
			}
			for _, own := range node.ExitNodeDNSResolvers().All() {
				servers = append(servers, own.AsStruct())
			}
		})
		return servers
	}
	return config.Resolvers
}

// ask returns the first server's IPv4 addresses. It adds the IPv6 addresses if none of those can be reached.
func (d *device) ask(servers []*dnstype.Resolver, name string) (found answer, err error) {
	for _, server := range servers {
		found = answer{expires: time.Now().Add(time.Hour)}
		for _, kind := range []dnsmessage.Type{dnsmessage.TypeA, dnsmessage.TypeAAAA} {
			if err = d.query(server, name, kind, &found); err != nil {
				break
			} else if slices.ContainsFunc(found.addresses, d.onTailnet) {
				return found, nil
			}
		}
		if err == nil {
			found.expires = time.Now().Add(missingTTL)
			return found, nil
		}
	}
	return found, err
}

func (d *device) query(server *dnstype.Resolver, name string, kind dnsmessage.Type, found *answer) error {
	asked, err := dnsmessage.NewName(name + ".")
	if err != nil {
		return err
	}
	id := uint16(rand.Uint32())
	message := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: id, RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: asked, Type: kind, Class: dnsmessage.ClassINET}},
	}
	packet, err := message.Pack()
	if err == nil {
		packet, err = d.exchange(server, packet)
	}
	if err != nil {
		return err
	} else if message.Unpack(packet) != nil || message.ID != id || message.RCode != dnsmessage.RCodeSuccess && message.RCode != dnsmessage.RCodeNameError {
		return errors.New("the server has failed")
	}
	for _, record := range message.Answers {
		if expires := time.Now().Add(time.Duration(record.Header.TTL) * time.Second); expires.Before(found.expires) {
			found.expires = expires
		}
		if address := addressIn(record); address.IsValid() {
			found.addresses = append(found.addresses, address)
		}
	}
	return nil
}

func addressIn(record dnsmessage.Resource) netip.Addr {
	switch data := record.Body.(type) {
	case *dnsmessage.AResource:
		return netip.AddrFrom4(data.A)
	case *dnsmessage.AAAAResource:
		return netip.AddrFrom16(data.AAAA).Unmap()
	}
	return netip.Addr{}
}

// dialServer uses the pod's network only for a public server, and only without an exit node.
func (d *device) dialServer(ctx context.Context, network, hostPort string) (net.Conn, error) {
	address, err := netip.ParseAddrPort(hostPort)
	isPublic := err != nil || address.Addr().IsGlobalUnicast() && !address.Addr().IsPrivate() && !tsaddr.CGNATRange().Contains(address.Addr())
	if isPublic && !d.onTailnet(address.Addr()) && !d.wantsExitNode.Load() {
		return new(net.Dialer).DialContext(ctx, network, hostPort)
	}
	return d.dial(ctx, strings.ToUpper(network), address)
}

func (d *device) exchange(server *dnstype.Resolver, query []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(d.ctx, queryTimeout)
	defer cancel()
	if address, isPlain := server.IPPort(); isPlain {
		conn, err := d.dialServer(ctx, "udp", address.String())
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		conn.SetDeadline(time.Now().Add(queryTimeout))
		conn.Write(query) // a failure shows as no reply
		reply := make([]byte, 4096)
		length, err := conn.Read(reply)
		return reply[:length], err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, server.Addr, bytes.NewReader(query))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/dns-message")
	response, err := (&http.Transport{DialContext: d.dialServer, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(io.LimitReader(response.Body, 1<<16))
}
