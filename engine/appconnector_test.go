package main

import (
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	"tailscale.com/tailcfg"
)

func followApps(t *testing.T, a *appConnector, app string) {
	self := tailcfg.Node{Tags: []string{"tag:apps"}, CapMap: tailcfg.NodeCapMap{appConnectorsAttribute: {
		tailcfg.RawMessage(app), `{"connectors": ["tag:other"], "domains": ["other.test"]}`,
	}}}
	if err := a.follow(self.View()); err != nil {
		t.Fatal(err)
	}
}

func answerFor(name, address string) dnsmessage.Message {
	alias := dnsmessage.MustNewName("edge.cdn.test.")
	return dnsmessage.Message{Answers: []dnsmessage.Resource{
		{Header: dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName(name + ".")}, Body: &dnsmessage.CNAMEResource{CNAME: alias}},
		{Header: dnsmessage.ResourceHeader{Name: alias}, Body: &dnsmessage.AResource{A: netip.MustParseAddr(address).As4()}},
	}}
}

func TestAnAppConnectorLearnsWithinItsRules(t *testing.T) {
	a := appConnector{learnt: takeLearnt(map[string][]byte{"profile-1||_routeInfo": []byte(`{"Domains": {"app.test": ["192.0.2.9", "169.254.0.1"]}}`)})}
	expect := func(wanted string) {
		t.Helper()
		if got := fmt.Sprint(a.learnt); got != wanted {
			t.Fatalf("got %s, want %s", got, wanted)
		}
	}
	a.configure(nil, &appSettings{Limit: 3, Never: []netip.Prefix{netip.MustParsePrefix("169.254.0.0/16")}})
	followApps(t, &a, `{"connectors": ["tag:apps"], "domains": ["App.test", "*.wild.test"], "routes": ["198.51.100.0/24", "128.0.0.0/1"]}`)
	for _, answer := range [][2]string{
		{"other.test", "192.0.2.1"}, {"sub.app.test", "192.0.2.2"}, {"app.test", "169.254.169.254"}, {"app.test", "198.51.100.7"},
		{"A.Wild.test", "192.0.2.3"},
	} {
		a.observe(answerFor(answer[0], answer[1]))
	}
	expect("[{192.0.2.9/32 app.test} {198.51.100.0/24 } {192.0.2.3/32 a.wild.test}]")
	a.observe(answerFor("app.test", "192.0.2.9"))
	a.observe(answerFor("b.wild.test", "192.0.2.4"))
	expect("[{198.51.100.0/24 } {192.0.2.9/32 app.test} {192.0.2.4/32 b.wild.test}]")
	followApps(t, &a, `{"connectors": ["*"], "domains": ["app.test"]}`)
	expect("[{192.0.2.9/32 app.test}]")
}
