package main

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Tailscale's API v2, and Headscale's version of it where the two differ.

const maxKeySeconds = 90 * 24 * 60 * 60

var keyDescription = regexp.MustCompile(`^[A-Za-z0-9 -]{0,50}$`)

func fail(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, object{"message": message})
}

// v2Call is an authorised request, handled with the tailnet locked.
type v2Call struct {
	http.ResponseWriter
	request *http.Request
	token   accessToken
}

func (t *tailnet) routeAPIv2(mux *http.ServeMux) {
	mux.HandleFunc("POST /api/v2/oauth/token", t.serveOAuth)
	if t.dialect == tailscale {
		mux.HandleFunc("POST /api/v2/oauth/token-exchange", t.serveTokenExchange)
	}
	route := func(method, path, scope string, handle func(v2Call)) {
		mux.HandleFunc(method+" /api/v2"+path, func(w http.ResponseWriter, r *http.Request) {
			t.mu.Lock()
			defer t.mu.Unlock()
			token, authenticated := t.authenticate(r)
			switch name := r.PathValue("tailnet"); {
			case !authenticated:
				fail(w, http.StatusUnauthorized, "API token invalid")
			case name != "" && name != "-":
				fail(w, http.StatusNotFound, fmt.Sprintf("tailnet %q not found", name))
			case !token.allows(scope, method):
				fail(w, http.StatusForbidden, "calling actor does not have enough permissions to perform this function")
			default:
				handle(v2Call{w, r, token})
			}
		})
	}
	route("POST", "/tailnet/{tailnet}/keys", "auth_keys", t.createKey)
	route("GET", "/tailnet/{tailnet}/keys", "auth_keys", t.listKeys)
	route("GET", "/tailnet/{tailnet}/keys/{id}", "auth_keys", t.withKey("not found", func(c v2Call, k *authKey) {
		writeJSON(c, http.StatusOK, t.keyV2(k))
	}))
	route("DELETE", "/tailnet/{tailnet}/keys/{id}", "auth_keys", t.withKey("key not found", func(_ v2Call, k *authKey) {
		k.revoked = time.Now()
	}))
	route("GET", "/tailnet/{tailnet}/devices", "devices:core", t.listDevices)
	route("GET", "/device/{id}", "devices:core", t.withDevice(t.getDevice))
	route("DELETE", "/device/{id}", "devices:core", t.withDevice(func(_ v2Call, n *node) { t.deleteNode(n) }))
	route("POST", "/device/{id}/name", "devices:core", t.withDevice(t.renameDevice))
	route("POST", "/device/{id}/tags", "devices:core", t.withDevice(t.retagDevice))
	route("POST", "/device/{id}/authorized", "devices:core", t.withDevice(t.approveDevice))
	route("POST", "/device/{id}/expire", "devices:core", t.withDevice(func(_ v2Call, n *node) { t.logOut(n) }))
	route("GET", "/device/{id}/routes", "devices:routes", t.withDevice(func(c v2Call, n *node) { writeJSON(c, http.StatusOK, routesV2(n)) }))
	route("POST", "/device/{id}/routes", "devices:routes", t.withDevice(t.setDeviceRoutes))
	if t.dialect == tailscale {
		for _, method := range []string{"GET", "PATCH", "PUT"} {
			route(method, "/tailnet/{tailnet}/dns/split-dns", "dns", t.serveSplitDNS)
		}
		t.routeServices(route)
	}
}

func (c v2Call) decode(into any) bool {
	ok := readJSON(c.request, into)
	if !ok {
		fail(c, http.StatusBadRequest, "invalid JSON in request body")
	}
	return ok
}

func (t *tailnet) withKey(missing string, handle func(v2Call, *authKey)) func(v2Call) {
	return func(c v2Call) {
		if k := t.findKey(func(k *authKey) bool { return t.keyID(k) == c.request.PathValue("id") }); k != nil {
			handle(c, k)
		} else {
			fail(c, http.StatusNotFound, missing)
		}
	}
}

func (t *tailnet) withDevice(handle func(v2Call, *node)) func(v2Call) {
	return func(c v2Call) {
		if n := t.nodeByID(c.request.PathValue("id")); n != nil {
			handle(c, n)
		} else if t.dialect == headscaleV2 {
			fail(c, http.StatusNotFound, "device not found")
		} else {
			fail(c, http.StatusNotFound, "no manageable device matching this ID found")
		}
	}
}

// mayAssign allows exactly the caller's own set of tags, or any tags that the caller owns.
func (t *tailnet) mayAssign(c v2Call, tags []string) bool {
	refused := t.refusedTags(tags, c.token.tags)
	if len(refused) == 0 || slices.Equal(tags, c.token.tags) {
		return true
	}
	if t.dialect == headscaleV2 && len(t.refusedTags(tags, nil)) == 0 {
		fail(c, http.StatusForbidden, "token may not assign tag "+refused[0])
	} else {
		fail(c, http.StatusBadRequest, tagRefusal(refused))
	}
	return false
}

func (t *tailnet) createKey(c v2Call) {
	var body struct {
		Description   string
		ExpirySeconds int
		Capabilities  struct {
			Devices *struct {
				Create struct {
					Reusable, Ephemeral, Preauthorized bool
					Tags                               []string
				}
			}
		}
	}
	switch {
	case !c.decode(&body):
	case body.Capabilities.Devices == nil:
		fail(c, http.StatusBadRequest, "exactly one capability scope must be populated")
	case body.ExpirySeconds < 0:
		fail(c, http.StatusBadRequest, "expirySeconds must be greater than or equal to 0")
	case body.ExpirySeconds > maxKeySeconds:
		fail(c, http.StatusBadRequest, fmt.Sprint("expirySeconds must be less than or equal to ", maxKeySeconds))
	case !keyDescription.MatchString(body.Description):
		fail(c, http.StatusBadRequest, "keys: description had invalid characters")
	case c.token.tags != nil && len(body.Capabilities.Devices.Create.Tags) == 0:
		fail(c, http.StatusBadRequest, "tailnet-owned auth key must have tags set")
	case t.mayAssign(c, body.Capabilities.Devices.Create.Tags):
		if body.ExpirySeconds == 0 {
			body.ExpirySeconds = maxKeySeconds
		}
		create := body.Capabilities.Devices.Create
		k := &authKey{
			description: body.Description, tags: create.Tags,
			reusable: create.Reusable, ephemeral: create.Ephemeral, preapproved: create.Preauthorized,
			expires: time.Now().Add(time.Duration(body.ExpirySeconds) * time.Second),
		}
		t.addKey(k)
		reply := t.keyV2(k)
		reply["key"] = k.secret
		writeJSON(c, http.StatusOK, reply)
	}
}

func (t *tailnet) listKeys(c v2Call) {
	keys := []object{}
	for _, k := range t.keys {
		// Without all=true, an OAuth token sees OAuth clients and no auth keys.
		if k.usable() && (c.token.tags == nil || c.request.FormValue("all") == "true") {
			listed := t.keyV2(k)
			delete(listed, "capabilities")
			keys = append(keys, listed)
		}
	}
	writeJSON(c, http.StatusOK, object{"keys": keys})
}

func (t *tailnet) keyV2(k *authKey) object {
	create := object{"reusable": k.reusable, "ephemeral": k.ephemeral, "preauthorized": k.preapproved, "tags": k.tags}
	return object{
		"id": t.keyID(k), "keyType": "auth", "description": k.description, "invalid": !k.usable(),
		"created": k.created.UTC(), "expires": k.expires.UTC(),
		"capabilities": object{"devices": object{"create": create}},
	}
}

func (t *tailnet) listDevices(c v2Call) {
	devices := []object{}
	for _, n := range t.allNodes() {
		device := t.deviceWithFields(c, n)
		if t.settings.ListedWithoutKey[n.name] {
			device["machineKey"] = ""
		}
		if !t.settings.Unlisted[n.name] {
			devices = append(devices, device)
		}
	}
	writeJSON(c, http.StatusOK, object{"devices": append(devices, t.extraDevices()...)})
}

func (t *tailnet) deviceV2(n *node) object {
	device := object{
		"id": fmt.Sprint(int64(n.id)), "nodeId": t.stableID(n), "name": n.name, "hostname": n.hostinfo.Hostname,
		"addresses": n.addresses(), "machineKey": n.machine, "nodeKey": n.key, "user": labUser.LoginName, "os": "linux",
		"authorized": n.approved, "isEphemeral": n.joinedBy.ephemeral, "keyExpiryDisabled": len(n.tags) > 0,
		"created": n.created.UTC(), "lastSeen": n.lastSeen.UTC(),
	}
	if len(n.tags) > 0 {
		device["tags"] = n.tags
	}
	if n.loggedOut {
		device["expires"] = n.created.UTC()
	}
	if t.dialect == tailscale {
		device["name"] = n.name + "." + domain
		device["connectedToControl"] = n.online()
	} else if n.online() {
		delete(device, "lastSeen")
	}
	return device
}

func (t *tailnet) renameDevice(c v2Call, n *node) {
	var body struct{ Name string }
	if c.decode(&body) && !t.rename(n, strings.TrimSuffix(body.Name, "."+domain)) {
		fail(c, http.StatusBadRequest, fmt.Sprintf("name %q is already taken", body.Name))
	}
}

func (t *tailnet) retagDevice(c v2Call, n *node) {
	var body struct{ Tags []string }
	switch {
	case !c.decode(&body):
	case len(body.Tags) == 0 && len(n.tags) > 0:
		fail(c, http.StatusBadRequest, "tagged nodes cannot be untagged without reauth")
	case t.mayAssign(c, body.Tags):
		n.tags = body.Tags
		t.markChanged(n)
	}
}

func (t *tailnet) approveDevice(c v2Call, n *node) {
	var body struct{ Authorized bool }
	if c.decode(&body) {
		n.approved = body.Authorized
		t.markChanged(n)
	}
}
