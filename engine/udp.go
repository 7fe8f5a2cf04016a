package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
)

const largestDatagram = 64 << 10

// listenUDP keeps a listener on each open port. netstack drops datagrams to the others.
func (d *device) listenUDP() {
	listeners := map[uint16]net.Listener{}
	for {
		var ports []uint16
		select {
		case ports = <-d.udpPorts:
		case <-d.ctx.Done():
			return // closing the server closes its listeners
		}
		for port, listener := range listeners {
			if !slices.Contains(ports, port) {
				listener.Close()
				delete(listeners, port)
			}
		}
		for _, port := range ports {
			if listeners[port] != nil {
				continue
			}
			listener, err := d.server.Listen("udp", fmt.Sprintf(":%d", port))
			if err != nil {
				fmt.Fprintf(os.Stderr, "%s: UDP port %d: %v\n", d.server.Hostname, port, err)
				continue
			}
			listeners[port] = listener
			go d.acceptUDP(listener)
		}
	}
}

// acceptUDP gets a connection from netstack for each client address and port.
func (d *device) acceptUDP(listener net.Listener) {
	for {
		flow, err := listener.Accept()
		if err != nil {
			return
		}
		go d.relayUDP(flow, func() (net.Conn, error) {
			client, hasClient := flow.RemoteAddr().(*net.UDPAddr)
			dialed, hasDialed := flow.LocalAddr().(*net.UDPAddr)
			if !hasClient || !hasDialed {
				return nil, net.ErrClosed
			}
			return d.greet(greeting{Device: d.id, Protocol: "UDP", Client: client.AddrPort(), Dialed: dialed.AddrPort()})
		})
	}
}

// relayUDP passes a flow to the proxy, one datagram to a frame, until the proxy ends the session.
func (d *device) relayUDP(flow net.Conn, connect func() (net.Conn, error)) {
	defer flow.Close()
	defer context.AfterFunc(d.ctx, func() { flow.Close() })()
	if !d.admit() {
		return
	}
	proxy, err := connect()
	if err != nil {
		return
	}
	go func() {
		defer proxy.Close()
		packDatagrams(proxy, flow)
	}()
	unpackDatagrams(flow, bufio.NewReader(proxy))
}

func packDatagrams(dst io.Writer, src io.Reader) error {
	buffer := make([]byte, frameHeader+largestDatagram)
	for {
		n, err := src.Read(buffer[frameHeader:])
		if err != nil {
			return err
		}
		binary.BigEndian.PutUint32(buffer, uint32(n))
		if _, err := dst.Write(buffer[:frameHeader+n]); err != nil {
			return err
		}
	}
}

func unpackDatagrams(dst io.Writer, src io.Reader) error {
	var header [frameHeader]byte
	var datagram []byte
	for {
		if _, err := io.ReadFull(src, header[:]); err != nil {
			return err
		}
		length := int(binary.BigEndian.Uint32(header[:]))
		datagram = slices.Grow(datagram[:0], length)[:length]
		if _, err := io.ReadFull(src, datagram); err != nil {
			return err
		}
		dst.Write(datagram) // one that cannot be sent is lost, as on any network
	}
}
