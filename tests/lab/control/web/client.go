package main

import (
	"bufio"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/websocket"
)

// echoWebSocket sends one message, and prints the answer.
func echoWebSocket(target string) error {
	conn, err := websocket.Dial(target, "", "https://lab.test")
	if err != nil {
		return err
	}
	var answer string
	err = errors.Join(websocket.Message.Send(conn, "hello"), websocket.Message.Receive(conn, &answer))
	fmt.Println(answer)
	return err
}

// load makes HTTPS requests, each client one after another, and prints their rate and their 99th percentile.
// One failed request fails the run.
func load(target string, clients int, period time.Duration, keepConnections bool) error {
	parsed, err := url.Parse(target)
	if err != nil {
		return err
	}
	address, err := net.ResolveTCPAddr("tcp4", parsed.Host+":443")
	if err != nil {
		return err
	}
	request := fmt.Appendf(nil, "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: lab\r\n\r\n", parsed.Path, parsed.Host)
	times, failures, start := make([][]time.Duration, clients), make([]error, clients), time.Now()
	var running sync.WaitGroup
	var isOver atomic.Bool
	go func() {
		if time.Sleep(period); period == 0 {
			io.Copy(io.Discard, os.Stdin)
		}
		isOver.Store(true)
	}()
	for i := range clients {
		running.Go(func() {
			c := client{address: address.String(), name: parsed.Host}
			defer c.close()
			for failures[i] == nil && !isOver.Load() {
				sent := time.Now()
				if failures[i] = c.get(request); !keepConnections {
					c.close()
				}
				times[i] = append(times[i], time.Since(sent))
			}
		})
	}
	running.Wait()
	seconds, all := time.Since(start).Seconds(), slices.Concat(times...)
	if err := errors.Join(failures...); err != nil || len(all) == 0 {
		return fmt.Errorf("after %d requests: %w", len(all), err)
	}
	slices.Sort(all)
	return json.NewEncoder(os.Stdout).Encode(map[string]float64{
		"perSecond": float64(len(all)) / seconds,
		"p99Ms":     all[len(all)*99/100].Seconds() * 1000,
	})
}

// client does less than http.Client, since it shares the machine's cores with the proxy. It repeats no request.
type client struct {
	address, name string
	conn          *tls.Conn
	replies       *bufio.Reader
}

func (c *client) get(request []byte) (err error) {
	if c.conn == nil {
		if c.conn, err = tls.Dial("tcp", c.address, &tls.Config{ServerName: c.name}); err != nil {
			return err
		}
		c.replies = bufio.NewReader(c.conn)
	}
	if _, err := c.conn.Write(request); err != nil {
		return err
	}
	response, err := http.ReadResponse(c.replies, nil)
	if err != nil {
		return err
	}
	if _, err = io.Copy(io.Discard, response.Body); response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	} else if response.Close {
		c.close()
	}
	return err
}

func (c *client) close() {
	if c.conn != nil {
		c.conn.Close()
		c.conn = nil
	}
}
