package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/cgi"
	"net/netip"
	"os/exec"
	"strconv"
	"sync"
	"time"

	"golang.org/x/net/websocket"
)

// rateLimit is how long /acme refuses, counted from its first request.
const rateLimit = 25 * time.Second

// serveHTTP serves HTTP/1.1 and HTTP/2, with or without TLS. It has no ServeMux, which would clean paths.
func serveHTTP(address, name, pem, repositories string, ports int) error {
	git, _ := exec.LookPath("git")
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + repositories, "GIT_HTTP_EXPORT_ALL=1"}}
	released := make(chan struct{})
	release := sync.OnceFunc(func() { close(released) })
	limitEnds := sync.OnceValue(func() time.Time { return time.Now().Add(rateLimit) })
	handle := func(w http.ResponseWriter, r *http.Request) {
		switch path := r.URL.Path; {
		case repositories != "":
			backend.ServeHTTP(w, r)
		case path == "/small":
			io.WriteString(w, "ok\n")
		case path == "/slow":
			time.Sleep(50 * time.Millisecond)
		case path == "/too-large":
			http.Error(w, "too large", http.StatusRequestEntityTooLarge)
		case path == "/zeros":
			sendZeros(w, r.URL.RawQuery)
		case path == "/websocket":
			websocket.Handler(func(conn *websocket.Conn) { io.Copy(conn, conn) }).ServeHTTP(w, r)
		case path == "/events":
			sendEvents(w, r, released)
		case path == "/release":
			release()
		case path == "/acme":
			limitACME(w, r, limitEnds())
		default:
			describe(w, r, name)
		}
	}
	server := &http.Server{Addr: address, Handler: http.HandlerFunc(handle), Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	for offset := 1; offset < ports; offset++ {
		first := netip.MustParseAddrPort(address)
		listener, err := net.Listen("tcp", netip.AddrPortFrom(first.Addr(), first.Port()+uint16(offset)).String())
		if err != nil {
			return err
		}
		go server.Serve(listener)
	}
	if pem != "" {
		return server.ListenAndServeTLS(pem, pem)
	}
	return server.ListenAndServe()
}

// describe answers with the request as it arrived.
func describe(w http.ResponseWriter, r *http.Request, name string) {
	length, err := io.Copy(io.Discard, r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	log.Print(r.Method, " ", r.RequestURI)
	json.NewEncoder(w).Encode(map[string]any{
		"name": name, "protocol": r.Proto, "tls": r.TLS != nil, "from": r.RemoteAddr,
		"host": r.Host, "target": r.RequestURI, "headers": r.Header, "trailers": r.Trailer, "length": length,
	})
}

func sendZeros(w http.ResponseWriter, count string) {
	left, _ := strconv.Atoi(count)
	w.Header().Set("Content-Length", count)
	for chunk := make([]byte, 64<<10); left > 0; left -= len(chunk) {
		if _, err := w.Write(chunk[:min(left, len(chunk))]); err != nil {
			return
		}
	}
}

// sendEvents sends one server-sent event at once, and the last one after a request for /release.
func sendEvents(w http.ResponseWriter, r *http.Request, released <-chan struct{}) {
	w.Header().Set("Content-Type", "text/event-stream")
	io.WriteString(w, "data: first\n\n")
	http.NewResponseController(w).Flush()
	select {
	case <-released:
		io.WriteString(w, "data: last\n\n")
	case <-r.Context().Done():
	}
}

// limitACME refuses as Let's Encrypt does until the limit ends, and then leads to the directory in the query.
func limitACME(w http.ResponseWriter, r *http.Request, ends time.Time) {
	left := time.Until(ends)
	if left <= 0 {
		http.Redirect(w, r, r.URL.RawQuery, http.StatusTemporaryRedirect)
		return
	}
	log.Print("refused an order")
	w.Header().Set("Retry-After", fmt.Sprint(int(left.Seconds())+1))
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(http.StatusTooManyRequests)
	io.WriteString(w, `{"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many certificates", "status": 429}`)
}
