package main

import (
	"sync"

	"golang.org/x/sys/unix"
)

// proxySocket is the engine's end of the connections socket. Go's net package would also wait for it to be writable, and
// so wake the engine each time that the proxy reads a message.
type proxySocket struct {
	descriptor int
	// sending lets only one thread block while the socket is full.
	sending sync.Mutex
}

func dialProxy(path string) (*proxySocket, error) {
	descriptor, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return &proxySocket{descriptor: descriptor}, unix.Connect(descriptor, &unix.SockaddrUnix{Name: path})
}

// send fails only if the proxy has exited, and then the engine exits too.
func (p *proxySocket) send(message []byte) {
	p.sending.Lock()
	defer p.sending.Unlock()
	unix.Send(p.descriptor, message, unix.MSG_NOSIGNAL)
}

// receive passes each message and its socket, or noSocket, to handle, until the proxy has closed its end.
func (p *proxySocket) receive(handle func(message []byte, socket int)) error {
	waiting, err := newPoller()
	if err != nil {
		return err
	}
	message, attachment := make([]byte, 1<<10), make([]byte, unix.CmsgSpace(4))
	return waiting.add(p.descriptor, func() {
		length, attached, _, _, err := unix.Recvmsg(p.descriptor, message, attachment, unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
		if length > 0 {
			handle(message[:length], parseSocket(attachment[:attached]))
		} else if err != unix.EAGAIN {
			waiting.remove(p.descriptor)
		}
	})
}

func parseSocket(attachment []byte) int {
	if messages, err := unix.ParseSocketControlMessage(attachment); err == nil && len(messages) > 0 {
		if sockets, err := unix.ParseUnixRights(&messages[0]); err == nil && len(sockets) > 0 {
			return sockets[0]
		}
	}
	return noSocket
}
