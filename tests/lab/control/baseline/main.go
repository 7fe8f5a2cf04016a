// Command baseline is what the benchmark compares against: one bare tsnet device that forwards one port.
//
// Copies that share a state directory run one at a time, and the next starts as soon as the last has exited.
// That is the fastest way for tsnet alone to move an identity.
package main

import (
	"context"
	"flag"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"tailscale.com/tsnet"
	"tailscale.com/types/logger"
)

func main() {
	server := &tsnet.Server{UserLogf: logger.Discard}
	flag.StringVar(&server.Dir, "dir", "", "state directory")
	flag.StringVar(&server.Hostname, "hostname", "tsnet", "name on the tailnet")
	flag.StringVar(&server.ControlURL, "control", "", "control server; the key comes from TS_AUTHKEY")
	backend := flag.String("backend", "", "address to forward port 80 to")
	flag.Parse()

	lock := must(os.Open(server.Dir))
	defer lock.Close()
	must(0, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	must(0, os.WriteFile(filepath.Join(server.Dir, "holder"), []byte(must(os.Hostname())), 0o644))

	listener := must(server.Listen("tcp", ":80"))
	defer server.Close()
	terminated, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	context.AfterFunc(terminated, func() { listener.Close() })
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		go forward(client, *backend)
	}
}

func forward(client net.Conn, address string) {
	defer client.Close()
	backend, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	go func() {
		defer backend.Close()
		io.Copy(backend, client)
	}()
	io.Copy(client, backend)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
