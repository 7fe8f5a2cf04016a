// lab-web has the servers and clients for the tests of HTTP routes. They are Go's standard ones, so that the
// proxy is not tested against its own libraries.
package main

import (
	"flag"
	"log"
)

func main() {
	log.SetFlags(0)
	name := flag.String("name", "web", "the server's name in its replies")
	pem := flag.String("tls", "", "a file with the server's certificate and key")
	repositories := flag.String("git", "", "the directory of the repositories to serve")
	recordings := flag.String("recordings", "", "the directory for the recorder's files")
	connections := flag.Int("connections", 32, "how many clients make requests at once")
	period := flag.Duration("for", 0, "how long to make requests; 0 means until the input ends")
	ports := flag.Int("ports", 1, "on how many ports to serve, counted from that of the address")
	flag.Parse()
	var err error
	switch target := flag.Arg(1); flag.Arg(0) {
	case "serve":
		err = serveHTTP(target, *name, *pem, *repositories, *ports)
	case "serve-ssh":
		err = serveSSH(target, *repositories)
	case "record":
		err = serveRecorder(target, *recordings)
	case "websocket":
		err = echoWebSocket(target)
	case "stall":
		err = stall(target, *connections)
	case "requests", "handshakes":
		err = load(target, *connections, *period, flag.Arg(0) == "requests")
	default:
		log.Fatal("usage: lab-web [flags] serve|serve-ssh|record ADDRESS, or websocket|stall|requests|handshakes URL")
	}
	if err != nil {
		log.Fatal(err)
	}
}
