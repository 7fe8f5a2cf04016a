package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"tailscale.com/sessionrecording"
)

const (
	// sizePatience is how long a terminal's output waits for the size that belongs in the header.
	sizePatience = time.Second
	maxWaiting   = 64 << 10
	// recorderTimeout is how long a recorder may take to confirm an event, or the end of a session.
	recorderTimeout = 30 * time.Second
)

func (d *device) dialRecorder(ctx context.Context, _, hostPort string) (net.Conn, error) {
	address, err := netip.ParseAddrPort(hostPort)
	if err != nil {
		return nil, err
	}
	return d.dial(ctx, "TCP", address)
}

func (d *device) sourceOf(client netip.AddrPort) (sessionrecording.Source, error) {
	node, user, found := d.backend.WhoIs("", client)
	if !found {
		return sessionrecording.Source{}, errors.New("no peer has that address")
	}
	source := sessionrecording.Source{Node: strings.TrimSuffix(node.Name(), "."), NodeID: node.StableID(), NodeTags: node.Tags().AsSlice()}
	if !node.IsTagged() {
		source.NodeUser, source.NodeUserID = user.LoginName, user.ID
	}
	return source, nil
}

// recordSession replies once a recorder has taken the session. It then reads the proxy's copy of the session, and
// returns when that is stored or the recording has failed.
func (d *device) recordSession(r request, proxy io.ReadWriter) error {
	source, err := d.sourceOf(r.Address)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(d.ctx)
	defer cancel()
	upload, _, stored, err := sessionrecording.ConnectToRecorder(ctx, r.Recorders, d.dialRecorder)
	if err != nil {
		return err
	}
	defer upload.Close()
	reply(proxy, nil, nil)
	s := r.Session
	recorded := &cast{upload: upload, start: time.Now(), header: &sessionrecording.CastHeader{
		Version: 2, Timestamp: time.Now().Unix(), Command: s.Command,
		SrcNode: source.Node, SrcNodeID: source.NodeID, SrcNodeTags: source.NodeTags, SrcNodeUser: source.NodeUser, SrcNodeUserID: source.NodeUserID,
		Kubernetes: &sessionrecording.Kubernetes{PodName: s.Pod, Namespace: s.Namespace, Container: s.Container, SessionType: s.Kind},
	}}
	ended := make(chan error, 1)
	go func() { ended <- recorded.follow(proxy, s) }()
	select {
	case err := <-stored:
		return cmp.Or(err, errors.New("the recorder has ended the recording"))
	case err := <-ended:
		if upload.Close(); err != nil {
			return err
		}
	}
	select {
	case err := <-stored:
		return err
	case <-time.After(recorderTimeout):
		return errors.New("the recorder has not confirmed the end of the recording")
	}
}

// cast writes an asciinema file, in version 2.
type cast struct {
	mu      sync.Mutex
	upload  io.Writer
	start   time.Time
	header  *sessionrecording.CastHeader // nil once it is written
	waiting bytes.Buffer
	failure error
}

// follow reads pieces of a session. Each has a byte for its direction, a length and its bytes. The first is empty, and
// says that the API server has started the session.
func (c *cast) follow(pieces io.Reader, s execSession) error {
	var head struct {
		IsOutput bool
		Length   uint32
	}
	if binary.Read(pieces, binary.BigEndian, &head) != nil {
		return nil
	}
	if s.HasTerminal {
		defer time.AfterFunc(sizePatience, func() { c.flush() }).Stop()
	} else if err := c.flush(); err != nil {
		return err
	}
	parse := c.readWebSocket
	if s.IsSPDY {
		parse = (&spdyStreams{cast: c, kinds: map[uint32]string{}}).read
	}
	parsers := map[bool]*io.PipeWriter{false: startParser(parse, false), true: startParser(parse, true)}
	defer parsers[false].Close()
	defer parsers[true].Close()
	for binary.Read(pieces, binary.BigEndian, &head) == nil {
		_, err := io.CopyN(parsers[head.IsOutput], pieces, int64(head.Length))
		if err == nil {
			// An empty write returns once the parser asks for more. So a stream is known before its data is read.
			_, err = parsers[head.IsOutput].Write(nil)
		}
		if err != nil {
			return errors.Join(err, c.flush())
		}
	}
	return c.flush()
}

func startParser(parse func(frames io.Reader, isOutput bool) error, isOutput bool) *io.PipeWriter {
	reader, writer := io.Pipe()
	go func() { reader.CloseWithError(parse(reader, isOutput)) }()
	return writer
}

// flush writes the header if it is due, and then the events that waited.
func (c *cast) flush() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.header != nil {
		c.failure, c.header = json.NewEncoder(c.upload).Encode(c.header), nil
	}
	if c.failure == nil {
		_, c.failure = c.waiting.WriteTo(c.upload)
	}
	return c.failure
}

func (c *cast) add(code, text string) error {
	c.mu.Lock()
	json.NewEncoder(&c.waiting).Encode([]any{time.Since(c.start).Seconds(), code, text})
	mayWait := c.header != nil && c.waiting.Len() < maxWaiting
	c.mu.Unlock()
	if mayWait {
		return nil
	}
	return c.flush()
}
