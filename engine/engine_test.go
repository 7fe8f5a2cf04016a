package main

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"tailscale.com/health/healthmsg"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
)

func TestTheStoreReportsOnlyChanges(t *testing.T) {
	var saves []map[string][]byte
	s := newStore(map[string][]byte{"a": []byte("1")}, func(state map[string][]byte) { saves = append(saves, state) })
	s.WriteState("a", []byte("1"))
	s.WriteState("b", []byte("2"))
	s.WriteState("a", nil)
	if len(saves) != 2 || len(saves[0]) != 2 || len(saves[1]) != 1 {
		t.Fatalf("saved %q", saves)
	}
	if _, err := s.ReadState("a"); err != ipn.ErrStateNotExist {
		t.Fatalf("a deleted key gave %v", err)
	}
}

func TestTheServeConfigIsKeptButNotSaved(t *testing.T) {
	var saves []map[string][]byte
	s := newStore(nil, func(state map[string][]byte) { saves = append(saves, state) })
	s.WriteState(ipn.ServeConfigKey("2f65"), []byte("{}"))
	s.WriteState("a", []byte("1"))
	if len(saves) != 1 || len(saves[0]) != 1 {
		t.Errorf("saved %q", saves)
	}
	if _, err := s.ReadState(ipn.ServeConfigKey("2f65")); err != nil {
		t.Error(err)
	}
}

func TestOnlyARejectedLoginIsReportedAsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		state   ipn.State
		authURL string
		health  []string
		expiry  *time.Time
		login   login
		want    phase
	}{
		"first login under way":   {state: ipn.NeedsLogin, login: login{registering: true}, want: phaseStarting},
		"key refused":             {state: ipn.NeedsLogin, login: login{true, "invalid key"}, want: phaseRefused},
		"registration throttled":  {state: ipn.NeedsLogin, login: login{true, "node registration rate limited"}, want: phaseStarting},
		"server fault on restart": {state: ipn.NoState, login: login{false, "database is locked"}, want: phaseStarting},
		"device unknown":          {state: ipn.NoState, authURL: "https://login.test/a", want: phaseRefused},
		"node key expired":        {state: ipn.NeedsLogin, expiry: new(time.Unix(1, 0)), want: phaseRefused},
		"login just accepted":     {state: ipn.NeedsLogin, want: phaseStarting},
		"flow logs":               {state: ipn.NeedsLogin, login: login{true, logsRequired + ". Remove"}, want: phaseFailed},
		"error, then success":     {state: ipn.Running, login: login{false, "invalid key"}, want: phaseRunning},
		"unapproved":              {state: ipn.NeedsMachineAuth, want: phaseNeedsApproval},
		"unsigned":                {state: ipn.Running, health: []string{healthmsg.LockedOut}, want: phaseNeedsSignature},
	} {
		now := &ipnstate.Status{
			BackendState: c.state.String(), AuthURL: c.authURL, Health: c.health,
			Self: &ipnstate.PeerStatus{KeyExpiry: c.expiry}, TailscaleIPs: []netip.Addr{netip.MustParseAddr("100.64.0.1")},
		}
		if got := summarize(now, c.login); got.Phase != c.want || strings.Contains(got.Message, "login.test") {
			t.Errorf("%s: got %+v, want %s", name, got, c.want)
		}
	}
}
