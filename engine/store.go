package main

import (
	"bytes"
	"maps"
	"strings"
	"sync"
	"sync/atomic"

	"tailscale.com/ipn"
)

// store keeps a device's state in memory, and passes a copy to changed after each change. It never waits
// until the state is saved: Tailscale writes while holding its main lock, so a slow API server would stall
// the device.
type store struct {
	mu      sync.Mutex
	values  map[string][]byte
	changed func(map[string][]byte)
	// unsaved has the keys whose values are dropped.
	unsaved sync.Map
	// ordersAfresh is set while an order must not name the certificate that it replaces.
	ordersAfresh atomic.Bool
}

// ShouldUseARIReplacesForRenewal is called by Tailscale's ACME client.
func (s *store) ShouldUseARIReplacesForRenewal(string) (bool, error) {
	return !s.ordersAfresh.Load(), nil
}

func newStore(saved map[string][]byte, changed func(map[string][]byte)) *store {
	values := map[string][]byte{}
	maps.Copy(values, saved)
	return &store{values: values, changed: changed}
}

func (s *store) ReadState(key ipn.StateKey) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, ok := s.values[string(key)]
	if !ok {
		return nil, ipn.ErrStateNotExist
	}
	return value, nil
}

func (s *store) WriteState(key ipn.StateKey, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, isUnsaved := s.unsaved.Load(string(key)); isUnsaved || bytes.Equal(s.values[string(key)], value) {
		return nil
	}
	if len(value) == 0 {
		delete(s.values, string(key))
	} else {
		s.values[string(key)] = bytes.Clone(value)
	}
	if !isServeConfig(string(key), nil) {
		saved := maps.Clone(s.values)
		maps.DeleteFunc(saved, isServeConfig)
		s.changed(saved)
	}
	return nil
}

// isServeConfig reports whether a key holds the ports of Funnel and of Services. The proxy sets those at each start,
// and saving them would write the identity at each change of a route.
func isServeConfig(key string, _ []byte) bool {
	return strings.HasPrefix(key, string(ipn.ServeConfigKey("")))
}
