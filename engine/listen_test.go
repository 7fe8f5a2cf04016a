package main

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestASYNWaitsWhileTheDeviceMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &device{prepared: make(chan struct{}), closed: make(chan struct{}), preparedAt: time.Now()}
		d.ctx, d.stop = context.WithCancel(context.Background())
		waitsUntil := func(port uint16, event string, cause func()) {
			isAnswered := false
			go func() {
				d.awaitListening(port)
				isAnswered = true
			}()
			if synctest.Wait(); isAnswered {
				t.Fatalf("answered before %s", event)
			}
			cause()
			if synctest.Wait(); !isAnswered {
				t.Fatalf("not answered after %s", event)
			}
		}
		d.listen(command{Opening: []uint16{443, 8443}})
		waitsUntil(80, "the start", func() { close(d.prepared) })
		waitsUntil(443, "its certificate", func() { d.listen(command{TCP: portRanges{{443, 443}}, Opening: []uint16{8443}}) })
		waitsUntil(8443, "the timeout", func() { time.Sleep(startPatience) })
		d.listen(command{Paused: true})
		waitsUntil(80, "the end of the pause", func() { d.listen(command{}) })
		d.stop()
		waitsUntil(80, "the device has left", func() { close(d.closed) })
	})
}
