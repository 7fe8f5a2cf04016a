package main

import (
	"net/http"

	"tailscale.com/tailcfg"
	"tailscale.com/tka"
	"tailscale.com/types/key"
	"tailscale.com/types/tkatype"
)

// tailnetLock is a Tailnet Lock that signs only the nodes in settings.Signed.
type tailnetLock struct {
	signer    key.NLPrivate
	authority *tka.Authority
	genesis   tka.AUM
}

func newTailnetLock() (*tailnetLock, error) {
	signer := key.NewNLPrivate()
	lock := &tailnetLock{signer: signer}
	var err error
	lock.authority, lock.genesis, err = tka.Create(tka.ChonkMem(), tka.State{
		Keys:              []tka.Key{{Kind: tka.Key25519, Public: signer.Public().Verifier(), Votes: 1}},
		DisablementValues: [][]byte{make([]byte, 32)},
	}, signer)
	return lock, err
}

func (l *tailnetLock) sign(node key.NodePublic) tkatype.MarshaledSignature {
	signature := tka.NodeKeySignature{SigKind: tka.SigDirect, KeyID: l.signer.KeyID()}
	// Neither call can fail for a valid key.
	signature.Pubkey, _ = node.MarshalBinary()
	signature.Signature, _ = l.signer.SignNKS(signature.SigHash())
	return signature.Serialize()
}

func (t *tailnet) serveLock(w http.ResponseWriter, r *http.Request) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.lock == nil || t.settings.LockUnavailable:
		http.NotFound(w, r)
	// The lock never changes, so every client that has it is up to date.
	case r.URL.Path == "/machine/tka/bootstrap":
		writeJSON(w, http.StatusOK, tailcfg.TKABootstrapResponse{GenesisAUM: t.lock.genesis.Serialize()})
	case r.URL.Path == "/machine/tka/sync/offer":
		head := t.lock.authority.Head().String()
		writeJSON(w, http.StatusOK, tailcfg.TKASyncOfferResponse{Head: head, Ancestors: []string{head}})
	default:
		http.NotFound(w, r)
	}
}
