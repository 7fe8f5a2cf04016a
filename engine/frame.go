package main

import (
	"bufio"
	"encoding/binary"
	"io"
)

// A connection crosses the Unix socket in frames: a 4-byte big-endian length,
// then that many bytes. An empty frame is a FIN, and a socket that closes
// without one is a reset. A bare stream could not tell the two apart, and a cut
// download would look complete.

const (
	frameHeader = 4
	bufferSize  = 32 << 10
)

func writeFrame(w io.Writer, payload []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(payload))), payload...))
	return err
}

// packStream sends all of src in frames, then a FIN.
func packStream(dst io.Writer, src io.Reader) error {
	buffer := make([]byte, bufferSize)
	for {
		n, readErr := src.Read(buffer[frameHeader:])
		if n > 0 {
			binary.BigEndian.PutUint32(buffer, uint32(n))
			if _, err := dst.Write(buffer[:frameHeader+n]); err != nil {
				return err
			}
		}
		if readErr == io.EOF {
			return writeFrame(dst, nil)
		} else if readErr != nil {
			return readErr
		}
	}
}

// unpackStream passes frames to dst, and returns nil only at a FIN.
func unpackStream(dst io.Writer, src *bufio.Reader) error {
	var header [frameHeader]byte
	for {
		if _, err := io.ReadFull(src, header[:]); err != nil {
			return err
		}
		left := int(binary.BigEndian.Uint32(header[:]))
		if left == 0 {
			return nil
		}
		for left > 0 {
			if _, err := src.Peek(1); err != nil {
				return err
			}
			chunk, _ := src.Peek(min(left, src.Buffered()))
			if _, err := dst.Write(chunk); err != nil {
				return err
			}
			left -= len(chunk)
			src.Discard(len(chunk))
		}
	}
}
