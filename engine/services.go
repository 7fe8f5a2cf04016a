package main

import (
	"maps"
	"net/netip"
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip"
	"tailscale.com/ipn"
	"tailscale.com/net/packet"
	"tailscale.com/tailcfg"
	"tailscale.com/types/ipproto"
)

// serviceAt returns the Tailscale Service that has this address, or nil.
func (d *device) serviceAt(address netip.Addr) *service {
	if table := d.services.Load(); table != nil {
		return (*table)[address]
	}
	return nil
}

// setServices serves exactly these Services. Unless they are active, the control server sends their clients elsewhere.
func (d *device) setServices(services map[string]*service, isActive bool) error {
	table, config := map[netip.Addr]*service{}, &ipn.ServeConfig{Services: map[tailcfg.ServiceName]*ipn.ServiceConfig{}}
	var advertised []string
	for _, label := range slices.Sorted(maps.Keys(services)) {
		s, name := services[label], "svc:"+label
		for _, address := range s.Addresses {
			table[address] = s
		}
		// An empty handler makes Tailscale report the port, and leave its connections to acceptTCP. Its own
		// forwarder would lose the reply after a client's FIN.
		handlers := map[uint16]*ipn.TCPPortHandler{}
		for _, ports := range s.TCP {
			handlers[ports[0]] = new(ipn.TCPPortHandler) // isDroppedForService passes the rest of a range
		}
		config.Services[tailcfg.ServiceName(name)] = &ipn.ServiceConfig{TCP: handlers}
		if isActive && s.Active {
			advertised = append(advertised, name)
		}
	}
	d.services.Store(&table)
	if err := d.backend.SetServeConfig(config, ""); err != nil {
		return err
	}
	return d.advertiseServices(advertised)
}

func (d *device) advertiseServices(names []string) error {
	if slices.Equal(d.backend.Prefs().AdvertiseServices().AsSlice(), names) {
		return nil
	}
	_, err := d.backend.EditPrefs(&ipn.MaskedPrefs{Prefs: ipn.Prefs{AdvertiseServices: names}, AdvertiseServicesSet: true})
	return err
}

// approvedServices returns the DNS name of each Service that the control server lets the device serve.
func (d *device) approvedServices() map[string]string {
	approved := map[string]string{}
	if network := d.backend.NetMapNoPeers(); network != nil {
		for name, addresses := range network.GetVIPServiceIPMap() {
			if len(addresses) > 0 && d.serviceAt(addresses[0]) != nil {
				approved[name.WithoutPrefix()] = name.WithoutPrefix() + "." + network.MagicDNSSuffix()
			}
		}
	}
	return approved
}

// dropServiceAddresses takes the Services' IPv4 addresses off netstack's interface, as netstack scans all of them for
// each packet. tsnet puts them back with each new network map, so call it regularly.
func (d *device) dropServiceAddresses() {
	table := d.services.Load()
	if table == nil {
		return
	}
	d.allowSpoofing()
	for address := range *table {
		if address.Is4() {
			d.stack.RemoveAddress(netstackInterface, tcpip.AddrFrom4(address.As4()))
		}
	}
}

// echoReplyOfService returns the reply to a ping for a Service, or nil. netstack answers only for its interface.
func (d *device) echoReplyOfService(p *packet.Parsed) []byte {
	if p.IPVersion != 4 || !p.IsEchoRequest() || d.serviceAt(p.Dst.Addr()) == nil {
		return nil
	}
	reply := p.ICMP4Header()
	reply.ToResponse()
	return packet.Generate(&reply, p.Payload())
}

// isDroppedForService reports whether tsnet would drop a packet to a Service that a device's own address would get.
// It takes only TCP to an open port, so a closed port would never refuse, and UDP would have no sessions.
func (d *device) isDroppedForService(p *packet.Parsed) bool {
	if d.serviceAt(p.Dst.Addr()) == nil {
		return false
	}
	isClosedTCP := p.IPProto == ipproto.TCP && !d.backend.ShouldInterceptVIPServiceTCPPort(p.Dst)
	return isClosedTCP || p.IPProto == ipproto.UDP || p.IPProto == ipproto.Fragment
}
