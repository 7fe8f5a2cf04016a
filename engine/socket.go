package main

import (
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// socket is the cluster's side of a TCP connection. The proxy has made it non-blocking, and has set
// SO_LINGER so that closing it sends a reset. So a crash of the proxy or the engine never looks like a FIN.
type socket struct {
	file *os.File
	raw  syscall.RawConn
	idle *poller
	parkedReader

	// The kernel reports a reset only once, possibly to a write. Later reads see a normal EOF.
	mu       sync.Mutex
	wasReset bool

	polledAt time.Time // only isDead uses it
}

func newSocket(descriptor int, idle *poller) (*socket, error) {
	if descriptor == noSocket {
		return nil, os.ErrClosed
	}
	file := os.NewFile(uintptr(descriptor), "socket")
	raw, err := file.SyscallConn()
	if err != nil {
		file.Close()
	}
	return &socket{file: file, raw: raw, idle: idle}, err
}

func (s *socket) readChunk(to func([]byte)) error {
	var chunk *[chunkSize]byte
	var length int
	var failure error
	err := s.raw.Read(func(descriptor uintptr) (done bool) {
		chunk = chunks.Get().(*[chunkSize]byte)
		if length, failure = unix.Read(int(descriptor), chunk[:]); length <= 0 {
			chunks.Put(chunk)
		}
		return failure != unix.EAGAIN
	})
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		s.file.SetReadDeadline(time.Time{})
		return errIdle
	case err != nil:
		return err
	case failure != nil:
		return failure
	case length > 0:
		to(chunk[:length])
		chunks.Put(chunk)
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wasReset {
		return unix.ECONNRESET
	}
	return io.EOF
}

func (s *socket) dismiss() {
	if !s.isParked() {
		s.file.SetReadDeadline(time.Unix(0, 1))
	}
}

func (s *socket) whenReadable(read func()) {
	s.park(read)
	err := os.ErrClosed
	s.control(func(descriptor int) { err = s.idle.add(descriptor, s.leavePoller) })
	if err != nil {
		s.leavePoller()
	}
}

func (s *socket) leavePoller() {
	s.control(s.idle.remove)
	s.resume()
}

func (s *socket) Write(data []byte) (written int, failure error) {
	err := s.raw.Write(func(descriptor uintptr) (done bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for written < len(data) {
			n, err := unix.Write(int(descriptor), data[written:])
			if err == unix.EAGAIN {
				return false
			} else if err != nil {
				// EPIPE means that a FIN came before the reset.
				failure, s.wasReset = err, err != unix.EPIPE
				break
			}
			written += n
		}
		return true
	})
	if err != nil {
		return written, err
	}
	return written, failure
}

func (s *socket) control(act func(descriptor int)) {
	s.raw.Control(func(descriptor uintptr) { act(int(descriptor)) }) // does nothing once it is closed
}

func (s *socket) closeWrite() {
	s.control(func(descriptor int) { unix.Shutdown(descriptor, unix.SHUT_WR) })
}

// awaitFailure waits for an error on a socket that has received a FIN. It returns false if the socket is
// closed first.
func (s *socket) awaitFailure() bool {
	for {
		err := s.raw.Read(func(descriptor uintptr) (done bool) { return has(int(descriptor), unix.POLLERR) })
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err == nil
		}
		s.file.SetReadDeadline(time.Time{})
	}
}

// isHungUp reports whether the proxy has closed its end of a Unix socket, and so reads no more.
func (s *socket) isHungUp() (isHungUp bool) {
	s.control(func(descriptor int) { isHungUp = has(descriptor, unix.POLLHUP) })
	return isHungUp && s.info() == nil
}

func has(descriptor int, event int16) bool {
	events := []unix.PollFd{{Fd: int32(descriptor)}}
	unix.Poll(events, 0)
	return events[0].Revents&event != 0
}

// info returns nil for a Unix socket, which the proxy passes when it serves the connection itself.
func (s *socket) info() (info *unix.TCPInfo) {
	s.control(func(descriptor int) {
		if found, err := unix.GetsockoptTCPInfo(descriptor, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			info = found
		}
	})
	return info
}

func (s *socket) isDelivered() bool {
	var queued int
	s.control(func(descriptor int) { queued, _ = unix.IoctlGetInt(descriptor, unix.SIOCOUTQ) })
	if queued == 0 {
		return true
	}
	info := s.info()
	if info == nil || info.State == unix.BPF_TCP_CLOSE {
		return true
	}
	// A FIN counts as one byte, and its acknowledgement is often delayed.
	isOnlyFIN := queued == 1 && info.State != unix.BPF_TCP_ESTABLISHED && info.State != unix.BPF_TCP_CLOSE_WAIT
	return isOnlyFIN
}

// isDead reports whether data has been unacknowledged for two keepalive periods. The kernel's keepalive
// covers only idle sockets, and TCP_USER_TIMEOUT would also drop a reader that has only paused.
func (s *socket) isDead(now time.Time, keepalive time.Duration) bool {
	if now.Sub(s.polledAt) < keepalive/8 {
		return false
	}
	s.polledAt = now
	info := s.info()
	if info == nil || info.Retransmits == 0 && info.Probes < 2 {
		return false
	}
	return time.Duration(info.Last_ack_recv)*time.Millisecond+keepalive/8 >= 2*keepalive
}

func (s *socket) reset() {
	s.control(s.idle.remove)
	s.file.Close()
	s.resume()
}

func (s *socket) close() {
	s.control(func(descriptor int) {
		unix.SetsockoptLinger(descriptor, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{})
	})
	s.file.Close()
}
