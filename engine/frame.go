package main

import (
	"encoding/binary"
	"io"
	"sync"
)

// A connection crosses the Unix socket in frames: a 4-byte big-endian length,
// then that many bytes. An empty frame is a FIN, and a socket that closes
// without one is a reset. A bare stream could not tell the two apart, and a cut
// download would look complete.

const (
	frameHeader = 4
	smallBuffer = 2 << 10
	largeBuffer = 64 << 10
)

var largeBuffers = sync.Pool{New: func() any { return new([largeBuffer]byte) }}

// elastic is a buffer that is large only while much is flowing. Most connections are idle most of the time.
type elastic struct {
	small [smallBuffer]byte
	large *[largeBuffer]byte
}

// after gives the space for the read that follows one of so many bytes.
func (e *elastic) after(bytes int) []byte {
	if bytes < smallBuffer-frameHeader {
		e.shrink()
		return e.small[:]
	}
	if e.large == nil {
		e.large = largeBuffers.Get().(*[largeBuffer]byte)
	}
	return e.large[:]
}

func (e *elastic) shrink() {
	if e.large != nil {
		largeBuffers.Put(e.large)
		e.large = nil
	}
}

func writeFrame(w io.Writer, payload []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(payload))), payload...))
	return err
}

// packStream sends all of src in frames, then a FIN.
func packStream(dst io.Writer, src io.Reader) (err error) {
	var space elastic
	defer space.shrink()
	for n := 0; err == nil; {
		buffer := space.after(n)
		if n, err = src.Read(buffer[frameHeader:]); n > 0 {
			binary.BigEndian.PutUint32(buffer, uint32(n))
			if _, err := dst.Write(buffer[:frameHeader+n]); err != nil {
				return err
			}
		}
	}
	if err == io.EOF {
		return writeFrame(dst, nil)
	}
	return err
}

// unpackStream passes frames to dst, and returns nil only at a FIN.
func unpackStream(dst io.Writer, src io.Reader) (err error) {
	var space elastic
	defer space.shrink()
	header, left := make([]byte, 0, frameHeader), 0
	for n := 0; err == nil; {
		buffer := space.after(n)
		n, err = src.Read(buffer)
		for chunk := buffer[:n]; len(chunk) > 0; {
			if left > 0 {
				written, err := dst.Write(chunk[:min(left, len(chunk))])
				if err != nil {
					return err
				}
				chunk, left = chunk[written:], left-written
			} else if header, chunk = append(header, chunk[0]), chunk[1:]; len(header) == frameHeader {
				if header, left = header[:0], int(binary.BigEndian.Uint32(header)); left == 0 {
					return nil
				}
			}
		}
	}
	return err
}
