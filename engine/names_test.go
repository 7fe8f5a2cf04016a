package main

import (
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnAnswerLastsForItsTTLAndThroughAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var known answers
		expect := func(wanted, served string) {
			t.Helper()
			got := known.get("db", func() (answer, error) {
				if served == "" {
					return answer{}, errors.New("no reply")
				}
				return answer{[]netip.Addr{netip.MustParseAddr(served)}, time.Now().Add(time.Minute)}, nil
			})
			if got[0].String() != wanted {
				t.Fatalf("got %v, not %s", got, wanted)
			}
		}
		expect("10.0.0.1", "10.0.0.1")
		expect("10.0.0.1", "10.0.0.2")
		time.Sleep(time.Minute)
		expect("10.0.0.1", "")
		time.Sleep(missingTTL)
		expect("10.0.0.2", "10.0.0.2")
	})
}

func TestA4via6NameIsComputed(t *testing.T) {
	if address, _ := viaAddress("10-0-0-1-via-7"); address.String() != "fd7a:115c:a1e0:b1a:0:7:a00:1" {
		t.Error(address)
	}
	for _, name := range []string{"10-0-0-256-via-7", "10-0-0-1-via-99999999999", "10-0-0-1-via-7.example.com"} {
		if _, isVia := viaAddress(name); isVia {
			t.Error(name)
		}
	}
}
