package main

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"tailscale.com/util/rands"
)

// The operator's OAuth client and federated identity share an id and a tag.
const (
	clientID  = "lab-client"
	clientTag = "tag:k8s-operator"
	audience  = "api.tailscale.com/" + clientID
	subject   = "system:serviceaccount:tailport:tailport"
)

// accessToken has no scopes and no tags if it is the admin's.
type accessToken struct {
	scopes  []string
	tags    []string
	expires time.Time
}

func (t *tailnet) serveOAuth(w http.ResponseWriter, r *http.Request) {
	_, secret, _ := r.BasicAuth()
	if secret == "" {
		secret = r.FormValue("client_secret")
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.grant(w, secret == t.settings.ClientSecret)
}

func (t *tailnet) serveTokenExchange(w http.ResponseWriter, r *http.Request) {
	_, err := jwt.Parse(r.FormValue("jwt"), func(*jwt.Token) (any, error) { return t.issuer.Public(), nil },
		jwt.WithAudience(audience), jwt.WithSubject(subject), jwt.WithExpirationRequired())
	t.mu.Lock()
	defer t.mu.Unlock()
	t.grant(w, err == nil && r.FormValue("client_id") == clientID)
}

// serveIdentityToken issues a ServiceAccount token, for tests that have no cluster.
func (t *tailnet) serveIdentityToken(w http.ResponseWriter, r *http.Request) {
	claims := jwt.MapClaims{"aud": audience, "sub": subject, "exp": time.Now().Add(time.Hour).Unix()}
	signed, err := jwt.NewWithClaims(jwt.SigningMethodES256, claims).SignedString(t.issuer)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	writeJSON(w, http.StatusOK, signed)
}

func (t *tailnet) grant(w http.ResponseWriter, authenticated bool) {
	if !authenticated && t.dialect == headscaleV2 {
		writeJSON(w, http.StatusUnauthorized, object{"error": "invalid_client", "error_description": "invalid client credentials"})
		return
	} else if !authenticated {
		fail(w, http.StatusUnauthorized, "API token invalid")
		return
	}
	secret := "tskey-api-" + rands.HexString(32)
	lifetime := time.Duration(t.settings.TokenSeconds) * time.Second
	t.tokens[secret] = accessToken{slices.Clone(t.settings.Scopes), []string{clientTag}, time.Now().Add(lifetime)}
	writeJSON(w, http.StatusOK, object{
		"access_token": secret, "token_type": "Bearer",
		"expires_in": t.settings.TokenSeconds, "scope": strings.Join(t.settings.Scopes, " "),
	})
}

func (t *tailnet) authenticate(r *http.Request) (accessToken, bool) {
	secret, isBearer := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !isBearer {
		secret, _, _ = r.BasicAuth()
	}
	if secret == t.settings.AdminToken {
		return accessToken{}, true
	}
	token := t.tokens[secret]
	return token, time.Now().Before(token.expires)
}

// allows treats a scope as including its read-only form.
func (a accessToken) allows(scope, method string) bool {
	return a.tags == nil || slices.Contains(a.scopes, scope) || method == http.MethodGet && slices.Contains(a.scopes, scope+":read")
}
