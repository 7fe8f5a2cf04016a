package main

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/moby/spdystream/spdy"
)

// The two protocols of kubectl exec and attach. Like Tailscale's proxy, these record what the user sees and not what
// the user types, since that may be a password.

const (
	maxControlBytes = 4 << 10
	maxStreams      = 16
	outputPiece     = 32 << 10
)

// webSocketStreams has the streams by the first byte of a message.
var webSocketStreams = map[byte]string{1: "stdout", 2: "stderr", 4: "resize"}

// read records one frame's data, and consumes it.
func (c *cast) read(stream string, isOutput bool, data io.Reader, length int64) error {
	isShown, isResize := isOutput && (stream == "stdout" || stream == "stderr"), !isOutput && stream == "resize"
	for length > 0 {
		piece := make([]byte, min(length, outputPiece))
		_, err := io.ReadFull(data, piece)
		if err == nil && isShown {
			err = c.add("o", string(piece))
		} else if err == nil && isResize {
			err = c.resize(piece)
		}
		if length -= int64(len(piece)); err != nil {
			return err
		}
	}
	return nil
}

func (c *cast) resize(message []byte) error {
	var size struct{ Width, Height int }
	if err := json.NewDecoder(bytes.NewReader(message)).Decode(&size); err != nil {
		return fmt.Errorf("reading a terminal's size: %w", err)
	}
	c.mu.Lock()
	header := c.header
	if header != nil {
		header.Width, header.Height = size.Width, size.Height
	}
	c.mu.Unlock()
	if header != nil {
		return c.flush()
	}
	return c.add("r", fmt.Sprintf("%dx%d", size.Width, size.Height))
}

// unmasked reads the payload of a WebSocket frame.
type unmasked struct {
	io.Reader
	key    [4]byte
	offset int
}

func (u *unmasked) Read(to []byte) (int, error) {
	length, err := u.Reader.Read(to)
	for i := range length {
		to[i] ^= u.key[(u.offset+i)%len(u.key)]
	}
	u.offset += length
	return length, err
}

// readWebSocket reads one direction, as in RFC 6455.
func (c *cast) readWebSocket(frames io.Reader, isOutput bool) (err error) {
	const continuation, binaryData, firstControl = 0, 2, 8
	next := func(value any) {
		if err == nil {
			err = binary.Read(frames, binary.BigEndian, value)
		}
	}
	var stream string
	for needsStream := false; err == nil; {
		var head [2]byte
		next(&head)
		kind, length, payload := head[0]&0x7f, int64(head[1]&0x7f), &unmasked{Reader: frames}
		if length == 126 {
			var short uint16
			next(&short)
			length = int64(short)
		} else if length == 127 {
			next(&length)
		}
		if head[1]&0x80 != 0 {
			next(&payload.key)
		}
		switch {
		case err != nil:
		case kind&0x70 != 0 || length < 0 || kind != continuation && kind != binaryData && kind < firstControl:
			err = errors.New("the session has a text or compressed frame, which cannot be recorded")
		case kind >= firstControl:
			err = c.read("", isOutput, payload, length)
		default:
			if needsStream = needsStream || kind == binaryData; needsStream && length > 0 {
				var number [1]byte
				_, err = io.ReadFull(payload, number[:])
				stream, needsStream, length = webSocketStreams[number[0]], false, length-1
			}
			if err == nil {
				err = c.read(stream, isOutput, payload, length)
			}
		}
	}
	return err
}

// spdyStreams is shared by the two directions, which take turns.
type spdyStreams struct {
	cast  *cast
	kinds map[uint32]string
}

func (s *spdyStreams) read(frames io.Reader, isOutput bool) error {
	var control bytes.Buffer
	framer, err := spdy.NewFramer(io.Discard, &control)
	for err == nil {
		var head [8]byte
		if _, err = io.ReadFull(frames, head[:]); err != nil {
			break
		}
		id, length := binary.BigEndian.Uint32(head[:]), int64(binary.BigEndian.Uint32(head[4:])&0xffffff)
		if isData := head[0]&0x80 == 0; isData {
			err = s.cast.read(s.kinds[id], isOutput, frames, length)
		} else if isOutput {
			_, err = io.CopyN(io.Discard, frames, length)
		} else if length > maxControlBytes {
			err = errors.New("the session has an oversized frame")
		} else {
			control.Write(head[:])
			if _, err = io.CopyN(&control, frames, length); err == nil {
				err = s.readControl(framer)
			}
		}
	}
	return err
}

func (s *spdyStreams) readControl(framer *spdy.Framer) error {
	frame, err := framer.ReadFrame()
	if opened, isNew := frame.(*spdy.SynStreamFrame); isNew {
		// A client must not rename a stream, to hide its output.
		if _, isKnown := s.kinds[uint32(opened.StreamId)]; isKnown || len(s.kinds) >= maxStreams {
			return errors.New("the session has too many streams")
		}
		s.kinds[uint32(opened.StreamId)] = opened.Headers.Get("streamType")
	}
	return err
}
