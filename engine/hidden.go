package main

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"tailscale.com/tailcfg"
	"tailscale.com/util/set"
	"tailscale.com/util/zstdframe"
)

// Each device holds a copy of every peer, and the default policy makes all of a group's hosts each other's peers. They
// never talk to each other, so they are taken out of the network map before Tailscale reads it.

// maxMapBytes limits one decoded message of the network map.
const maxMapBytes = 1 << 30

// peerName has the name as well as the id, since a Headscale that has lost its database uses its ids again.
type peerName struct {
	ID      tailcfg.StableNodeID `json:"id"`
	DNSName string               `json:"dnsName"`
}

type hiddenPeers struct {
	names atomic.Pointer[set.Set[peerName]]
}

func (h *hiddenPeers) replace(names []peerName) {
	h.names.Store(new(set.SetOf(names)))
}

func (h *hiddenPeers) has(id tailcfg.StableNodeID, name string) bool {
	names := h.names.Load()
	return names != nil && names.Contains(peerName{id, strings.TrimSuffix(name, ".")})
}

// filterMap takes a response of the control server. A peer relay must know the hosts that ask it for a path.
func (d *device) filterMap(response *http.Response) {
	if !d.isRelay && response.StatusCode == http.StatusOK && response.Request.URL.Path == "/machine/map" {
		response.Body = &mapFilter{ReadCloser: response.Body, hidden: d.settings.hidden, eachPeer: d.eachPeer, dropped: set.Set[tailcfg.NodeID]{}}
	}
}

// mapFilter reads one stream of the network map. Each message is a length, and then JSON compressed with zstd.
type mapFilter struct {
	io.ReadCloser
	hidden   *hiddenPeers
	eachPeer func(func(tailcfg.NodeView))
	dropped  set.Set[tailcfg.NodeID]
	hasBegun bool // the first message must be a whole map
	unread   []byte
}

func (f *mapFilter) Read(to []byte) (int, error) {
	if len(f.unread) == 0 {
		var size uint32
		if err := binary.Read(f.ReadCloser, binary.LittleEndian, &size); err != nil {
			return 0, err
		}
		message, err := io.ReadAll(io.LimitReader(f.ReadCloser, min(int64(size), maxMapBytes)))
		if err == nil {
			message, err = f.filter(message)
		}
		if err != nil {
			return 0, err
		}
		f.unread = append(binary.LittleEndian.AppendUint32(nil, uint32(len(message))), message...)
	}
	length := copy(to, f.unread)
	if f.unread = f.unread[length:]; len(f.unread) == 0 {
		f.unread = nil
	}
	return length, nil
}

// filter leaves the other fields as they are, since Tailscale tells an empty list from a missing one.
func (f *mapFilter) filter(compressed []byte) ([]byte, error) {
	text, err := zstdframe.AppendDecode(nil, compressed, zstdframe.MaxDecodedSize(maxMapBytes))
	if err != nil {
		return nil, err
	}
	var message map[string]json.RawMessage
	if err := json.Unmarshal(text, &message); err != nil || message == nil {
		return compressed, err
	}
	var peers, changed, patches []json.RawMessage
	var removed []tailcfg.NodeID
	for name, list := range map[string]any{"Peers": &peers, "PeersChanged": &changed, "PeersChangedPatch": &patches, "PeersRemoved": &removed} {
		if raw := message[name]; raw != nil {
			if err := json.Unmarshal(raw, list); err != nil {
				return nil, err
			}
		}
	}
	before, removals := len(peers)+len(changed)+len(patches), len(removed)
	if len(peers) > 0 {
		clear(f.dropped)
		// The first peer stays for now: Tailscale takes an empty list for no change, and would keep its old peers.
		peers = append(peers[:1], slices.DeleteFunc(peers[1:], f.dropsNode)...)
	} else if f.hasBegun {
		// A new host is a peer before the proxy knows it.
		f.eachPeer(func(peer tailcfg.NodeView) {
			if f.hidden.has(peer.StableID(), peer.Name()) {
				f.dropped.Add(peer.ID())
				removed = append(removed, peer.ID())
			}
		})
	}
	f.hasBegun = f.hasBegun || message["Node"] != nil
	changed, patches = slices.DeleteFunc(changed, f.dropsNode), slices.DeleteFunc(patches, f.dropsPatch)
	if len(peers)+len(changed)+len(patches) == before && len(removed) == removals {
		return compressed, nil
	}
	delete(message, "KeepAlive")
	message["Peers"], message["PeersChanged"] = encodeList(peers), encodeList(changed)
	message["PeersChangedPatch"], message["PeersRemoved"] = encodeList(patches), encodeList(removed)
	text, err = json.Marshal(message)
	return zstdframe.AppendEncode(nil, text, zstdframe.FastestCompression), err
}

func encodeList[T any](list []T) json.RawMessage {
	if len(list) == 0 {
		return nil
	}
	text, _ := json.Marshal(list) // it was decoded from JSON
	return text
}

func (f *mapFilter) dropsNode(text json.RawMessage) bool {
	var node struct {
		ID       tailcfg.NodeID
		StableID tailcfg.StableNodeID
		Name     string
	}
	if json.Unmarshal(text, &node) != nil || !f.hidden.has(node.StableID, node.Name) {
		f.dropped.Delete(node.ID)
		return false
	}
	f.dropped.Add(node.ID)
	return true
}

func (f *mapFilter) dropsPatch(text json.RawMessage) bool {
	var patch struct{ NodeID tailcfg.NodeID }
	return json.Unmarshal(text, &patch) == nil && f.dropped.Contains(patch.NodeID)
}
