package main

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

func TestTheRenewalTimeIsTheMiddleOfTheAuthoritysWindow(t *testing.T) {
	authority := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/renewal-info/") {
			fmt.Fprint(w, `{"suggestedWindow": {"start": "2030-01-01T00:00:00Z", "end": "2030-01-03T00:00:00Z"}}`)
		} else {
			fmt.Fprintf(w, `{"newOrder": "http://%[1]s/order", "renewalInfo": "http://%[1]s/renewal-info"}`, r.Host)
		}
	}))
	defer authority.Close()
	t.Setenv("TS_DEBUG_ACME_DIRECTORY_URL", authority.URL)
	holder := httptest.NewTLSServer(nil)
	defer holder.Close()
	chain := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: holder.Certificate().Raw})

	advised, err := renewalTime(t.Context(), string(chain))
	if err != nil || !advised.Equal(time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC)) {
		t.Fatalf("got %v, %v", advised, err)
	}
}
