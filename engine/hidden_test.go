package main

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"reflect"
	"testing"

	"tailscale.com/tailcfg"
	"tailscale.com/util/set"
	"tailscale.com/util/zstdframe"
)

func TestHiddenPeersLeaveTheNetworkMapAndNothingElseChanges(t *testing.T) {
	host := func(id tailcfg.NodeID) *tailcfg.Node {
		return &tailcfg.Node{ID: id, StableID: "host", Name: "host.ts.test."}
	}
	laptop, stream := &tailcfg.Node{ID: 1, StableID: "host", Name: "laptop.ts.test."}, new(bytes.Buffer)
	var known []*tailcfg.Node
	f := &mapFilter{ReadCloser: io.NopCloser(stream), hidden: new(hiddenPeers), dropped: set.Set[tailcfg.NodeID]{}}
	f.eachPeer = func(visit func(tailcfg.NodeView)) {
		for _, node := range known {
			visit(node.View())
		}
	}
	f.hidden.replace([]peerName{{"host", "host.ts.test"}})
	expect := func(sent any, want tailcfg.MapResponse) {
		t.Helper()
		message := zstdframe.AppendEncode(nil, must(json.Marshal(sent)))
		stream.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(message))), message...))
		var got tailcfg.MapResponse
		json.Unmarshal(must(zstdframe.AppendDecode(nil, must(io.ReadAll(f))[4:])), &got)
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	type nodes = []*tailcfg.Node
	expect(map[string]any{"Node": laptop, "Peers": nodes{laptop, host(2)}, "PacketFilter": []int{}},
		tailcfg.MapResponse{Node: laptop, Peers: nodes{laptop}, PacketFilter: []tailcfg.FilterRule{}})
	expect(tailcfg.MapResponse{PeersChanged: nodes{host(3)}, PeersChangedPatch: []*tailcfg.PeerChange{{NodeID: 1}, {NodeID: 2}}},
		tailcfg.MapResponse{PeersChangedPatch: []*tailcfg.PeerChange{{NodeID: 1}}})
	expect(tailcfg.MapResponse{KeepAlive: true}, tailcfg.MapResponse{KeepAlive: true})
	// This list removes the laptop, which an empty list would not do.
	expect(tailcfg.MapResponse{Peers: nodes{host(2), host(3)}}, tailcfg.MapResponse{Peers: nodes{host(2)}})
	known = nodes{host(2)}
	expect(tailcfg.MapResponse{KeepAlive: true}, tailcfg.MapResponse{PeersRemoved: []tailcfg.NodeID{2}})
}
