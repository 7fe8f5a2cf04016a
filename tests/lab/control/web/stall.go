package main

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"strconv"
	"sync"
)

const streamsPerConnection = 250

// stall fills HTTP/2 connections with downloads that it does not read. It prints how many got each status or
// error, and keeps them open until its input ends.
func stall(target string, connections int) error {
	var mu sync.Mutex
	var running sync.WaitGroup
	statuses, bodies := map[string]int{}, []io.ReadCloser{}
	for range connections {
		windows := &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10, StrictMaxConcurrentRequests: true}
		client := &http.Client{Transport: &http.Transport{ForceAttemptHTTP2: true, MaxConnsPerHost: 1, HTTP2: windows}}
		for range streamsPerConnection {
			running.Go(func() {
				response, err := client.Get(target)
				mu.Lock()
				defer mu.Unlock()
				if err != nil {
					statuses[cause(err)]++
					return
				}
				statuses[strconv.Itoa(response.StatusCode)]++
				bodies = append(bodies, response.Body)
			})
		}
	}
	running.Wait()
	if err := json.NewEncoder(os.Stdout).Encode(statuses); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, os.Stdin)
	for _, body := range bodies {
		body.Close()
	}
	return err
}

// cause leaves out the client's port, so that equal failures are counted together.
func cause(err error) string {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err.Error()
}
