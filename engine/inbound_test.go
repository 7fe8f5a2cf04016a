package main

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// tcpPacket is a segment from a peer. Its data is the low bytes of its sequence numbers.
func tcpPacket(version int, fields header.TCPFields, options []byte, size int) []byte {
	fields.DataOffset, fields.Flags = uint8(header.TCPMinimumSize+len(options)), fields.Flags|header.TCPFlagAck
	tcp := append(make(header.TCP, header.TCPMinimumSize), options...)
	tcp.Encode(&fields)
	for i := range size {
		tcp = append(tcp, byte(int(fields.SeqNum)+i))
	}
	ip := make([]byte, header.IPv4MinimumSize)
	peer, own := tcpip.AddrFrom4([4]byte{100, 64, 0, 2}), tcpip.AddrFrom4([4]byte{100, 64, 0, 1})
	header.IPv4(ip).Encode(&header.IPv4Fields{TotalLength: uint16(len(ip) + len(tcp)), Protocol: 6, SrcAddr: peer, DstAddr: own})
	if version == 6 {
		ip, peer, own = make([]byte, header.IPv6MinimumSize), tcpip.AddrFrom16([16]byte{0xfd, 2}), tcpip.AddrFrom16([16]byte{0xfd, 1})
		header.IPv6(ip).Encode(&header.IPv6Fields{PayloadLength: uint16(len(tcp)), TransportProtocol: 6, SrcAddr: peer, DstAddr: own})
	}
	tcp.SetChecksum(^tun.Checksum(tcp, tun.PseudoHeaderChecksum(6, peer.AsSlice(), own.AsSlice(), uint16(len(tcp)))))
	return append(ip, tcp...)
}

func TestOnlyConsecutiveDataOfOneFlowIsJoined(t *testing.T) {
	for _, version := range []int{4, 6} {
		data := func(port uint16, sequence uint32, flags header.TCPFlags) []byte {
			return tcpPacket(version, header.TCPFields{SrcPort: port, SeqNum: sequence, Flags: flags}, nil, 1000)
		}
		damaged := data(2, 8000, 0)
		damaged[len(damaged)-1]++
		packets := [][]byte{
			data(1, 0, 0), data(1, 1000, header.TCPFlagPsh), data(1, 2000, 0), data(2, 3000, 0), data(2, 5000, 0),
			data(2, 6000, header.TCPFlagFin), data(2, 7000, header.TCPFlagSyn), damaged, damaged[:30],
		}
		for i := range uint32(70) {
			packets = append(packets, data(3, i*1000, 0))
		}
		var got []string
		joinSegments(packets, 0, func(segment) {}, func(view *buffer.View) {
			s, _ := parseSegment(view.AsSlice())
			got = append(got, fmt.Sprint(s.tcp.SourcePort(), s.tcp.SequenceNumber(), len(s.tcp.Payload())))
			for i, value := range s.tcp.Payload() {
				if value != byte(int(s.tcp.SequenceNumber())+i) {
					t.Fatalf("byte %d of %s is wrong", i, got[len(got)-1])
				}
			}
		})
		want := []string{"1 0 2000", "1 2000 1000", "2 3000 1000", "2 5000 1000", "2 6000 1000", "3 0 65000", "3 65000 5000"}
		if !slices.Equal(got, want) {
			t.Errorf("IPv%d: got %q", version, got)
		}
	}
}

func TestNetstackLearnsOfAGapLaterOnAPathThatReorders(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		roundTrip, firstGap, patience time.Duration
		firstGapReports               int
	}{
		"after a loss":       {40 * ms, 50 * ms, 10 * ms, 1},
		"after reordering":   {40 * ms, 6 * ms, 40 * ms, 0},
		"before any timeout": {100 * ms, 6 * ms, 50 * ms, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			repeated := make(chan struct{}, 10)
			all := &downloads{deliver: func(*buffer.View) { repeated <- struct{}{} }, gaps: map[flow]*gaps{}}
			acknowledgement := func(next, start, end uint32) segment {
				option := binary.BigEndian.AppendUint32([]byte{1, 1, header.TCPOptionSACK, 10}, start)
				s, _ := parseSegment(tcpPacket(4, header.TCPFields{AckNum: next}, binary.BigEndian.AppendUint32(option, end), 0))
				return s
			}
			_, remove := all.add(acknowledgement(0, 0, 0).flow(), c.roundTrip)
			defer remove()
			isShown := func(after time.Duration, next, start, end uint32) bool {
				time.Sleep(after)
				s := acknowledgement(next, start, end)
				all.hideReordering(s)
				return len(s.tcp.ParsedOptions().SACKBlocks) > 0
			}
			if isShown(0, 100, 200, 500) || isShown(c.firstGap, 600, 700, 900) || isShown(c.patience-ms, 600, 700, 1000) {
				t.Errorf("%s: netstack saw a gap before %v", name, c.patience)
			}
			before := len(repeated)
			if before != c.firstGapReports {
				t.Errorf("%s: there were %d reports before %v", name, before, c.patience)
			}
			time.Sleep(2 * ms)
			if len(repeated) != before+1 || !isShown(0, 600, 700, 1100) {
				t.Errorf("%s: after %v the gap is hidden, or was reported %d times", name, c.patience, len(repeated)-before)
			}
		})
	}
}
