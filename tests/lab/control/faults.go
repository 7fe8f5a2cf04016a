package main

import (
	"bufio"
	"context"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"time"
)

// fault makes the calls that it matches fail. PUT /lab/faults replaces the list, and the first match wins.
type fault struct {
	Match string // a regular expression on "METHOD /path?query"
	After int    // the number of matching calls that pass first
	Times int    // the number of calls that then fail; 0 means all

	DelayMillis int
	Status      int // reply with this status instead of handling the call
	Message     string
	RetryAfter  string
	Expired     bool // answer a watch with 410 Gone, as the API server does
	LoseReply   bool // handle the call, then drop the connection
	Cut         bool // drop the connection, also for calls in progress
	Hold        bool // hold the reply until the fault is removed, also for calls in progress

	pattern *regexp.Regexp
	hits    int
}

// call is one entry of GET /lab/journal. Its status is 0 until the call has ended.
type call struct {
	Call    string    `json:"call"`
	Status  int       `json:"status"`
	Faulted bool      `json:"faulted"`
	At      time.Time `json:"at"`
}

func (t *tailnet) setFaults(r *http.Request) bool {
	var faults []*fault
	if !readJSON(r, &faults) {
		return false
	}
	for _, f := range faults {
		var err error
		if f.pattern, err = regexp.Compile(f.Match); err != nil {
			return false
		}
	}
	t.faults = faults
	for c := range t.open {
		if slices.ContainsFunc(faults, func(f *fault) bool { return f.Cut && f.After == 0 && f.pattern.MatchString(c.line) }) {
			c.cancel()
		}
	}
	t.markChanged()
	return true
}

// activeCall is a call in progress.
type activeCall struct {
	http.ResponseWriter
	tailnet *tailnet
	line    string
	entry   int
	status  int
	ctx     context.Context
	cancel  context.CancelFunc
}

func (t *tailnet) begin(w http.ResponseWriter, r *http.Request) (*activeCall, fault) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := &activeCall{ResponseWriter: w, tailnet: t, line: r.Method + " " + r.URL.RequestURI(), entry: len(t.journal)}
	c.ctx, c.cancel = context.WithCancel(r.Context())
	t.open[c] = true
	var chosen fault
	for _, f := range t.faults {
		if !f.pattern.MatchString(c.line) {
			continue
		}
		if f.hits++; chosen.pattern == nil && f.hits > f.After && (f.Times == 0 || f.hits <= f.After+f.Times) {
			chosen = *f
		}
	}
	t.journal = append(t.journal, call{Call: c.line, Faulted: chosen.pattern != nil, At: time.Now()})
	return c, chosen
}

func (t *tailnet) end(c *activeCall) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.journal[c.entry].Status = c.status
	delete(t.open, c)
	c.cancel()
}

// heldUntil returns a channel to wait on if a fault holds the reply, and nil otherwise.
func (c *activeCall) heldUntil() <-chan struct{} {
	t := c.tailnet
	t.mu.Lock()
	defer t.mu.Unlock()
	if slices.ContainsFunc(t.faults, func(f *fault) bool { return f.Hold && f.pattern.MatchString(c.line) }) {
		return t.changed
	}
	return nil
}

func (c *activeCall) WriteHeader(status int) {
	c.status = status
	c.ResponseWriter.WriteHeader(status)
}

func (c *activeCall) Write(body []byte) (int, error) {
	for faultsChanged := c.heldUntil(); faultsChanged != nil; faultsChanged = c.heldUntil() {
		select {
		case <-faultsChanged:
		case <-c.ctx.Done():
			return 0, c.ctx.Err()
		}
	}
	return c.ResponseWriter.Write(body)
}

// buffered lets a handler finish before its reply is sent, so that a held reply does not keep the tailnet
// locked.
func buffered(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply := httptest.NewRecorder()
		handler.ServeHTTP(reply, r)
		maps.Copy(w.Header(), reply.Header())
		w.WriteHeader(reply.Code)
		w.Write(reply.Body.Bytes())
	})
}

func (c *activeCall) Flush() {
	http.NewResponseController(c.ResponseWriter).Flush()
}

func (c *activeCall) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(c.ResponseWriter).Hijack()
}

// journaled records every call, and applies the faults.
func (t *tailnet) journaled(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c, f := t.begin(w, r)
		defer t.end(c)
		r = r.WithContext(c.ctx)
		select {
		case <-time.After(time.Duration(f.DelayMillis) * time.Millisecond):
		case <-c.ctx.Done():
		}
		if f.RetryAfter != "" {
			w.Header().Set("Retry-After", f.RetryAfter)
		}
		switch {
		case f.Cut || c.ctx.Err() != nil:
			panic(http.ErrAbortHandler)
		case f.LoseReply:
			lost := httptest.NewRecorder()
			handler.ServeHTTP(lost, r)
			c.status = lost.Code
			panic(http.ErrAbortHandler)
		case f.Status != 0:
			fail(c, f.Status, f.Message)
		case f.Expired:
			gone := object{"kind": "Status", "status": "Failure", "reason": "Expired", "message": "too old resource version", "code": http.StatusGone}
			writeJSON(c, http.StatusOK, object{"type": "ERROR", "object": gone})
		default:
			handler.ServeHTTP(c, r)
		}
	})
}
