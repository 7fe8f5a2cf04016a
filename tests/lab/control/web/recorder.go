package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

// serveRecorder stands in for Tailscale's recorder, which is not open source. It speaks the protocol of the package
// sessionrecording. It appends to the files casts and events, and goes silent while the file stalled exists.
func serveRecorder(address, directory string) error {
	open := func(name string) (*os.File, error) {
		return os.OpenFile(filepath.Join(directory, name), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	}
	isStalled := func() bool {
		_, err := os.Stat(filepath.Join(directory, "stalled"))
		return err == nil
	}
	casts, err := open("casts")
	if err != nil {
		return err
	}
	events, err := open("events")
	if err != nil {
		return err
	}
	http.HandleFunc("HEAD /v2/", func(http.ResponseWriter, *http.Request) {})
	http.HandleFunc("POST /v2/event", func(w http.ResponseWriter, r *http.Request) {
		event, _ := io.ReadAll(r.Body)
		events.Write(append(event, '\n'))
	})
	http.HandleFunc("POST /v2/record", func(w http.ResponseWriter, r *http.Request) {
		pieces := make(chan []byte)
		go func() {
			defer close(pieces)
			for err := error(nil); err == nil; {
				piece, length := make([]byte, 64<<10), 0
				length, err = r.Body.Read(piece)
				pieces <- piece[:length]
			}
		}()
		for total := 0; !isStalled(); {
			fmt.Fprintf(w, "{\"ack\":%d}\n", total)
			http.NewResponseController(w).Flush()
			select {
			case piece, isOpen := <-pieces:
				if !isOpen {
					return
				}
				casts.Write(piece)
				total += len(piece)
			case <-time.After(time.Second):
			}
		}
		<-r.Context().Done()
	})
	server := http.Server{Addr: address, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	return server.ListenAndServe()
}
