// Command delay adds latency: it holds each packet that is routed into a tun device for a while, then writes
// it back. It can also lose and reorder packets. It exists because not every kernel has netem.
package main

import (
	"bytes"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// overtakenBy is how much longer a reordered packet is held.
	overtakenBy = 2 * time.Millisecond
	outageEvery = 2 * time.Second
)

type packet struct {
	due  time.Time
	data []byte
}

func main() {
	name := flag.String("device", "delay", "an existing tun device")
	delay := flag.Duration("by", 15*time.Millisecond, "how long each packet is held")
	loss := flag.Float64("loss", 0, "the share of the packets that is lost")
	reorder := flag.Float64("reorder", 0, "the share of the packets that later ones overtake")
	outage := flag.Duration("outage", 0, "for how long all packets are lost, every 2 s")
	flag.Parse()
	// With offload, one packet here would be dozens of datagrams.
	tun, err := attach(*name, *loss == 0 && *reorder == 0)
	if err != nil {
		log.Fatal(err)
	}
	usual, late := writeWhenDue(tun), writeWhenDue(tun)
	buffer, random, start := make([]byte, 1<<17), rand.New(rand.NewPCG(1, 1)), time.Now()
	for {
		n, err := tun.Read(buffer)
		if err != nil {
			log.Fatal(err)
		}
		switch draw := random.Float64(); {
		case draw < *loss || time.Since(start)%outageEvery < *outage:
		case draw < *loss+*reorder:
			late <- packet{time.Now().Add(*delay + overtakenBy), bytes.Clone(buffer[:n])}
		default:
			usual <- packet{time.Now().Add(*delay), bytes.Clone(buffer[:n])}
		}
	}
}

func writeWhenDue(tun *os.File) chan<- packet {
	queue := make(chan packet, 1<<16)
	go func() {
		for p := range queue {
			time.Sleep(time.Until(p.due))
			tun.Write(p.data) // a failure is a lost packet
		}
	}()
	return queue
}

// attach opens the tun device. With UDP offload, this program does not limit the throughput.
func attach(name string, withOffload bool) (*os.File, error) {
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
	offloads := unix.TUN_F_CSUM
	if withOffload {
		offloads |= unix.TUN_F_USO4 | unix.TUN_F_USO6
	}
	if err := unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, offloads); err != nil {
		log.Printf("no UDP offload, which needs Linux 6.2: %v", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}
