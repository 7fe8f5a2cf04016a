package main

import (
	"context"
	"encoding/pem"
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"tailscale.com/envknob"
	"tailscale.com/ipn"
	"tailscale.com/tempfork/acme"
	"tailscale.com/tsweb"
)

const (
	certificateTimeout = 2 * time.Minute
	renewalInfoTimeout = 5 * time.Second
	// accountKeyName is where Tailscale keeps the device's ACME account.
	accountKeyName ipn.StateKey = "acme-account.key.pem"
	// rateLimitGrace lets the ACME client read a refusal, and repeat a request that has to wait only briefly.
	rateLimitGrace = 3 * time.Second
)

// Tailscale's ACME client uses the default HTTP client.
func init() {
	http.DefaultClient.Transport = rateLimitWatcher{http.DefaultTransport}
}

// certificateDomain is the name of the device, or of one of its Services. It is empty if that gets no certificate.
func (d *device) certificateDomain(service string) string {
	for _, domain := range d.server.CertDomains() {
		if service == "" || strings.HasPrefix(domain, service+".") {
			return domain
		}
	}
	return ""
}

// certificate returns the device's HTTPS certificate, which Tailscale orders and stores. For a Service it always
// orders one, since the replicas share that certificate and the proxy stores it.
func (d *device) certificate(service, accountKey string, renew bool) (*order, error) {
	domain := d.certificateDomain(service)
	if domain == "" {
		return nil, nil
	} else if service != "" {
		d.store.unsaved.Store(domain+".crt", true)
		d.store.unsaved.Store(domain+".key", true)
	}
	// A device keeps the account that it has, because only that account can renew its certificate.
	if _, err := d.server.Store.ReadState(accountKeyName); err != nil {
		d.server.Store.WriteState(accountKeyName, []byte(accountKey)) // the store cannot fail
	}
	ctx, cancel := context.WithTimeout(d.ctx, certificateTimeout)
	defer cancel()
	ctx = context.WithValue(ctx, cancelOrder{}, cancel)
	// With no validity, Tailscale would renew in the background and only log a failure.
	validity := time.Nanosecond
	if renew {
		validity = math.MaxInt64
	}
	pair, err := d.backend.GetCertPEMWithValidity(ctx, domain, validity)
	// The authority refuses to replace a certificate twice, as after a move during a renewal, or after a restore.
	if refusal, ok := errors.AsType[*acme.Error](err); ok && renew && refusal.StatusCode != http.StatusTooManyRequests {
		d.store.ordersAfresh.Store(true)
		defer d.store.ordersAfresh.Store(false)
		pair, err = d.backend.GetCertPEMWithValidity(ctx, domain, validity)
	}
	if err == nil {
		return &order{Issued: &certificate{Chain: string(pair.CertPEM), Key: string(pair.KeyPEM)}}, nil
	}
	if refusal, ok := errors.AsType[tsweb.HTTPStatuser](err); ok && refusal.HTTPStatus().Code == http.StatusTooManyRequests {
		seconds, _ := strconv.Atoi(refusal.HTTPStatus().Header.Get("Retry-After"))
		return &order{RateLimited: &rateLimit{Message: err.Error(), Seconds: seconds}}, nil
	}
	return nil, err
}

// renewalTime is the middle of the window in which the certificate's authority wants it renewed.
func renewalTime(ctx context.Context, chain string) (time.Time, error) {
	leaf, _ := pem.Decode([]byte(chain))
	if leaf == nil {
		return time.Time{}, errors.New("the certificate is not in PEM")
	}
	ctx, cancel := context.WithTimeout(ctx, renewalInfoTimeout)
	defer cancel()
	client := acme.Client{DirectoryURL: envknob.String("TS_DEBUG_ACME_DIRECTORY_URL")}
	info, err := client.FetchRenewalInfo(ctx, leaf.Bytes)
	if err != nil {
		return time.Time{}, err
	}
	window := info.SuggestedWindow
	return window.Start.Add(window.End.Sub(window.Start) / 2), nil
}

// cancelOrder is the context key for the function that cancels an order.
type cancelOrder struct{}

// rateLimitWatcher cancels an order that meets a rate limit. The ACME client would wait in silence until the
// order's timeout, and only then return the limit.
type rateLimitWatcher struct{ http.RoundTripper }

func (w rateLimitWatcher) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.RoundTripper.RoundTrip(request)
	cancel, isOrder := request.Context().Value(cancelOrder{}).(context.CancelFunc)
	if isOrder && err == nil && response.StatusCode == http.StatusTooManyRequests {
		time.AfterFunc(rateLimitGrace, cancel)
	}
	return response, err
}
