package main

import (
	"net/http"

	"tailscale.com/tailcfg"
	"tailscale.com/tka"
	"tailscale.com/tstest/tkatest"
	"tailscale.com/types/key"
)

// tailnetLock is a Tailnet Lock whose only signing key is thrown away, so every node stays unsigned.
type tailnetLock struct {
	storage   tka.Chonk
	authority *tka.Authority
	genesis   tka.AUM
}

func newTailnetLock() (*tailnetLock, error) {
	signer := key.NewNLPrivate()
	lock := &tailnetLock{storage: tka.ChonkMem()}
	var err error
	lock.authority, lock.genesis, err = tka.Create(lock.storage, tka.State{
		Keys:              []tka.Key{{Kind: tka.Key25519, Public: signer.Public().Verifier(), Votes: 1}},
		DisablementValues: [][]byte{make([]byte, 32)},
	}, signer)
	return lock, err
}

func (t *tailnet) serveLock(w http.ResponseWriter, r *http.Request) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.lock == nil:
		http.NotFound(w, r)
	case r.URL.Path == "/machine/tka/bootstrap":
		tkatest.HandleTKABootstrap(w, r, tailcfg.TKABootstrapResponse{GenesisAUM: t.lock.genesis.Serialize()})
	case r.URL.Path == "/machine/tka/sync/offer":
		tkatest.HandleTKASyncOffer(w, r, t.lock.authority, t.lock.storage)
	case r.URL.Path == "/machine/tka/sync/send":
		tkatest.HandleTKASyncSend(w, r, t.lock.authority, t.lock.storage)
	default:
		http.NotFound(w, r)
	}
}
