package main

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
)

// kubeGateway passes /kube/<caller>/... to the real API server. The light lab's
// pods go through it, so that their Kubernetes and Tailscale calls share one
// journal and one set of faults.
func kubeGateway(server, caFile string) (http.Handler, error) {
	if server == "" {
		return http.NotFoundHandler(), nil
	}
	target, err := url.Parse(server)
	if err != nil {
		return nil, err
	}
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)
	return &httputil.ReverseProxy{
		Transport:     &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true},
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
		ErrorHandler:  func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Path = strings.TrimPrefix(r.In.URL.Path, "/kube/"+r.In.PathValue("caller"))
			r.Out.URL.RawPath = ""
			r.SetURL(target)
		},
	}, nil
}
