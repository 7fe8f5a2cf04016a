package main

import (
	"bytes"
	"encoding/binary"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/moby/spdystream/spdy"
	"tailscale.com/sessionrecording"
)

type sent struct {
	isOutput bool
	bytes    string
}

// record returns the cast without its times, for a session that arrives in pieces of this size.
func record(s execSession, size int, frames []sent) (string, error) {
	pieces, upload := bytes.NewBuffer(make([]byte, 5)), new(strings.Builder)
	for _, frame := range frames {
		for rest := frame.bytes; rest != ""; rest = rest[min(size, len(rest)):] {
			binary.Write(pieces, binary.BigEndian, frame.isOutput)
			binary.Write(pieces, binary.BigEndian, uint32(min(size, len(rest))))
			pieces.WriteString(rest[:min(size, len(rest))])
		}
	}
	err := (&cast{upload: upload, start: time.Now(), header: new(sessionrecording.CastHeader)}).follow(pieces, s)
	return regexp.MustCompile(`"version":0,|,"timestamp.*|\[[-0-9.e]+,|\n`).ReplaceAllString(upload.String(), ""), err
}

func spdyFrames(t *testing.T, frames ...spdy.Frame) (all []sent) {
	var wire bytes.Buffer
	framer, _ := spdy.NewFramer(&wire, nil)
	for _, frame := range frames {
		if err := framer.WriteFrame(frame); err != nil {
			t.Fatal(err)
		}
		data, isData := frame.(*spdy.DataFrame)
		all = append(all, sent{isData && data.StreamId != 7, string(wire.Next(wire.Len()))})
	}
	return all
}

func open(id spdy.StreamId, kind string) spdy.Frame {
	return &spdy.SynStreamFrame{StreamId: id, Headers: http.Header{"streamtype": {kind}}}
}

func TestBothProtocolsGiveOneCastHoweverTheyAreCut(t *testing.T) {
	long, first, second := strings.Repeat("x", 300), `{"Width":80,"Height":24}`, `{"Width":90,"Height":30}`
	masked := func(payload string) sent {
		frame := []byte{0x82, 0x80 | byte(len(payload)), 1, 2, 3, 4}
		for i := range len(payload) {
			frame = append(frame, payload[i]^byte(i%4+1))
		}
		return sent{false, string(frame)}
	}
	data := func(id spdy.StreamId, text string) spdy.Frame {
		return &spdy.DataFrame{StreamId: id, Data: []byte(text)}
	}
	for isSPDY, frames := range map[bool][]sent{
		false: {
			{true, "\x02\x00\x00\x03\x01hi\x89\x01!\x80\x02ho"}, masked("\x04" + first), masked("\x00password"), masked("\x04" + second),
			{true, "\x82\x7e\x01\x2d\x02" + long + "\x82\x03\x03{}"},
		},
		true: spdyFrames(t,
			open(1, "error"), open(3, "stdout"), open(5, "stderr"), open(7, "resize"), open(9, "stdout"), data(3, "hi"), data(3, "ho"),
			data(7, first), &spdy.PingFrame{Id: 1}, data(7, second), data(5, long), data(1, "{}"),
		),
	} {
		for _, size := range []int{1, 7, 1000} {
			got, err := record(execSession{IsSPDY: isSPDY, HasTerminal: true}, size, frames)
			if wanted := `{"width":80,"height":24"o","hi"]"o","ho"]"r","90x30"]"o","` + long + `"]`; err != nil || got != wanted {
				t.Errorf("SPDY %v, pieces of %d: %v: %s", isSPDY, size, err, got)
			}
		}
	}
}

func TestASessionThatCouldHideItsOutputFails(t *testing.T) {
	for isSPDY, frames := range map[bool][]sent{
		false: {{true, "\x81\x051aGk="}},
		true:  spdyFrames(t, open(3, "stdout"), open(3, "error")),
	} {
		if got, err := record(execSession{IsSPDY: isSPDY}, 1000, frames); err == nil {
			t.Errorf("SPDY %v: %s", isSPDY, got)
		}
	}
}
