// Command lab-control is the lab's control server. Unmodified Tailscale clients
// join it, and it answers the part of the Tailscale or Headscale API that
// tailport uses. Tests control it through the lab API under /lab (labapi.go).
//
// It is a mock. Its tests check it against Tailscale's own Go client, and
// against replies recorded from a real Headscale.
package main

import (
	"crypto/tls"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"os"

	"github.com/golang-jwt/jwt/v5"
)

// dialect is the control server whose API and behaviour are imitated.
type dialect string

const (
	tailscale   dialect = "tailscale"
	headscale27 dialect = "headscale-0.27"
	headscale29 dialect = "headscale-0.29"
	headscaleV2 dialect = "headscale-v2"
)

type options struct {
	listen, relay, dialect, issuerKey, certificate, kubeServer, kubeCA string
}

func main() {
	var o options
	flag.StringVar(&o.listen, "listen", "127.0.0.1:8080", "address to serve on")
	flag.StringVar(&o.relay, "relay", "127.0.0.1:3443", "address of the relay")
	flag.StringVar(&o.dialect, "dialect", string(tailscale), "tailscale, headscale-0.27, headscale-0.29 or headscale-v2")
	flag.StringVar(&o.issuerKey, "issuer-key", "", "PEM file with the key that signs workload identity tokens")
	flag.StringVar(&o.certificate, "tls", "", "PEM file with a certificate and its key, to serve HTTPS")
	flag.StringVar(&o.kubeServer, "kube", "", "URL of the API server behind /kube/")
	flag.StringVar(&o.kubeCA, "kube-ca", "", "PEM file with that server's CA")
	flag.Parse()
	log.Fatal(run(o))
}

func run(o options) error {
	relay, err := netip.ParseAddrPort(o.relay)
	if err != nil {
		return err
	}
	t := newTailnet(dialect(o.dialect), relay)
	pem, err := os.ReadFile(o.issuerKey)
	if err == nil {
		t.issuer, err = jwt.ParseECPrivateKeyFromPEM(pem)
	}
	if err != nil {
		return fmt.Errorf("-issuer-key: %w", err)
	}
	gateway, err := kubeGateway(o.kubeServer, o.kubeCA)
	if err != nil {
		return err
	}
	mux := t.handler()
	mux.Handle("/kube/{caller}/", t.journaled(gateway))

	server := &http.Server{Addr: o.listen, Handler: mux}
	if o.certificate == "" {
		return server.ListenAndServe()
	}
	// The upgrade to Noise needs HTTP/1.1.
	server.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){}
	return server.ListenAndServeTLS(o.certificate, o.certificate)
}

func (t *tailnet) handler() *http.ServeMux {
	api := http.NewServeMux()
	if t.dialect == tailscale || t.dialect == headscaleV2 {
		t.routeAPIv2(api)
	}
	if t.dialect != tailscale {
		t.routeAPIv1(api)
	}
	public := http.NewServeMux()
	public.Handle("/api/", buffered(api))
	if version, ok := map[dialect]string{headscale27: "v0.27.1", headscale29: "v0.29.2", headscaleV2: "dev"}[t.dialect]; ok {
		public.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) {
			writeJSON(w, http.StatusOK, object{"version": version})
		})
	}
	t.routeAzure(api)
	public.Handle("/azure/", buffered(api))
	t.routeClients(public)
	mux := http.NewServeMux()
	mux.Handle("/", t.journaled(public))
	t.routeLabAPI(mux)
	return mux
}

type object = map[string]any

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	json.NewEncoder(w).Encode(body)
}

func readJSON(r *http.Request, into any) bool {
	return json.NewDecoder(r.Body).Decode(into) == nil
}
