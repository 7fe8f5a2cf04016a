// Command delay adds latency: it holds each packet that is routed into a tun device for a while, then writes
// it back. It exists because not every kernel has netem.
package main

import (
	"bytes"
	"flag"
	"log"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

type packet struct {
	due  time.Time
	data []byte
}

func main() {
	name := flag.String("device", "delay", "an existing tun device")
	delay := flag.Duration("by", 15*time.Millisecond, "how long each packet is held")
	flag.Parse()
	tun, err := attach(*name)
	if err != nil {
		log.Fatal(err)
	}
	queue := make(chan packet, 1<<16)
	go func() {
		for p := range queue {
			time.Sleep(time.Until(p.due))
			tun.Write(p.data) // a failure is a lost packet
		}
	}()
	buffer := make([]byte, 1<<17)
	for {
		n, err := tun.Read(buffer)
		if err != nil {
			log.Fatal(err)
		}
		queue <- packet{time.Now().Add(*delay), bytes.Clone(buffer[:n])}
	}
}

// attach opens the tun device with UDP offload, so that this program does not limit the throughput.
func attach(name string) (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return nil, err
	}
	if err := unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_USO4|unix.TUN_F_USO6); err != nil {
		log.Printf("no UDP offload, which needs Linux 6.2: %v", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}
