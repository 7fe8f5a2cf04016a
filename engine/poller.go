package main

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// poller waits for many sockets with one goroutine. Go's net package would need a goroutine for each socket.
type poller struct {
	epoll   int
	mu      sync.Mutex
	readers map[int32]func()
}

func newPoller() (*poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err == nil {
		err = unix.SetNonblock(epoll, true) // so that Go waits for it without a thread
	}
	if err != nil {
		return nil, err
	}
	raw, err := os.NewFile(uintptr(epoll), "epoll").SyscallConn()
	if err != nil {
		return nil, err
	}
	p := &poller{epoll: epoll, readers: map[int32]func(){}}
	events := make([]unix.EpollEvent, 128)
	go raw.Read(func(uintptr) (done bool) {
		for p.serve(events) {
		}
		return false
	})
	return p, nil
}

// serve reads from the sockets that are ready, and reports whether more may be ready.
func (p *poller) serve(events []unix.EpollEvent) bool {
	ready, err := unix.EpollWait(p.epoll, events, 0)
	for _, event := range events[:max(ready, 0)] {
		p.mu.Lock()
		read := p.readers[event.Fd]
		p.mu.Unlock()
		if read != nil {
			read()
		}
	}
	return ready > 0 || err == unix.EINTR
}

// add registers a socket. The poller calls read whenever the socket is readable.
func (p *poller) add(socket int, read func()) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.readers[int32(socket)] = read
	return unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(socket)})
}

// remove must be called before the socket is closed.
func (p *poller) remove(socket int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.readers, int32(socket))
	unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, socket, nil)
}
