package main

import (
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/waiter"
	"tailscale.com/net/netns"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// startOffline starts a device whose control server is a closed port on loopback.
func startOffline(t *testing.T) *device {
	netns.SetEnabled(false)
	c := command{Device: 1, Hostname: "test", ControlURL: "http://127.0.0.1:1"}
	d := newDevice(settings{dir: t.TempDir(), keepalive: defaultKeepalive, hidden: new(hiddenPeers)}, newBudget(), nil, c, func(event) {})
	if err := d.server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { d.server.Close() })
	if err := d.prepare(); err != nil {
		t.Fatal(err)
	}
	return d
}

// addPeers gives magicsock peers that have no traffic.
func addPeers(d *device, count int) (peers []tailcfg.NodeView) {
	for i := range count {
		address := netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)}), 32)
		node := &tailcfg.Node{ID: tailcfg.NodeID(i + 2), Key: key.NewNode().Public(), DiscoKey: key.NewDisco().Public(), Addresses: []netip.Prefix{address}}
		peers = append(peers, node.View())
	}
	d.server.Sys().MagicSock.Get().SetNetworkMap((&tailcfg.Node{ID: 1}).View(), peers)
	return peers
}

func TestTsnetStillHasTheFieldsThatTheEngineUses(t *testing.T) {
	d := startOffline(t)
	if d.backend == nil || d.wireguard == nil || d.stack == nil || d.dispatcher == nil {
		t.Errorf("a part is missing from %+v", d.internals)
	}
	if _, err := inspectControlResponses(d.control.Load(), d.server.ControlURL, d.filterMap); err != nil {
		t.Error(err)
	}
	if err := setPeerAPI(d.backend, true); err != nil {
		t.Error(err)
	}
	peer := addPeers(d, 1)[0]
	if found, err := pathTo(d.server, peer.Key()); err != nil || found != (path{address: peer.Addresses().At(0).Addr()}) {
		t.Errorf("the path to a silent peer is %+v, %v", found, err)
	}
}

func TestNetstackStillHasTheFieldsThatTheEngineUses(t *testing.T) {
	events := new(waiter.Queue)
	_, tcpEvents, tcpErr := endpointOf(gonet.NewTCPConn(events, nil))
	_, udpEvents, udpErr := endpointOf(gonet.NewUDPConn(events, nil))
	if tcpEvents != events || udpEvents != events || tcpErr != nil || udpErr != nil {
		t.Fatalf("got %v and %v", tcpErr, udpErr)
	}
}

func TestSlowStartOnAShortPathEndsAtTheEnginesLimit(t *testing.T) {
	endpoint, _, _ := endpointOf(newFixture(t).client)
	var info tcpip.TCPInfoOption
	err := setSlowStartLimit(endpoint, shortPathPackets)
	if endpoint.GetSockOpt(&info); err != nil || info.SndSsthresh != shortPathPackets {
		t.Fatalf("the limit is %d, %v", info.SndSsthresh, err)
	}
}

func TestAFieldThatHasMovedIsAnError(t *testing.T) {
	for _, path := range [][]string{{"ep"}, {"gone"}, {"wq", "gone"}} {
		var err error
		if field[*stack.Stack](gonet.NewTCPConn(nil, nil), &err, path...); err == nil {
			t.Errorf("%v was accepted as a stack", path)
		}
	}
}
