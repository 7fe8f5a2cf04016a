package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"tailscale.com/sessionrecording"
)

// recordEvent sends one request of the Kubernetes API to the first recorder that takes it.
func (d *device) recordEvent(r request) error {
	source, err := d.sourceOf(r.Address)
	if err != nil {
		return err
	}
	target, err := url.ParseRequestURI(r.URL)
	if err != nil {
		return errors.New("the request's path is malformed")
	}
	event, err := json.Marshal(sessionrecording.Event{
		Type: sessionrecording.KubernetesAPIEventType, Timestamp: time.Now().Unix(), UserAgent: r.UserAgent, Source: source,
		Request:    sessionrecording.Request{Method: r.Method, Path: r.URL, Body: r.Body, QueryParameters: target.Query()},
		Kubernetes: describeRequest(r.Method, target),
	})
	if err != nil {
		return err
	}
	for _, recorder := range r.Recorders {
		// SendEvent has no time limit, and leaves its connection open.
		sending, done := context.WithTimeout(d.ctx, recorderTimeout)
		failure := sessionrecording.SendEvent(recorder, bytes.NewReader(event), func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := d.dialRecorder(ctx, network, address)
			if err == nil {
				context.AfterFunc(sending, func() { conn.Close() })
			}
			return conn, err
		})
		if done(); failure == nil {
			return nil
		}
		err = errors.Join(err, failure)
	}
	return err
}

// describeRequest reads a request as the API server does. The library for that would bring much of the API server.
func describeRequest(method string, target *url.URL) sessionrecording.KubernetesRequestInfo {
	info := sessionrecording.KubernetesRequestInfo{Path: target.Path, Verb: strings.ToLower(method)}
	parts, query := strings.Split(strings.Trim(target.Path, "/"), "/"), target.Query()
	if len(parts) >= 4 && parts[0] == "apis" {
		info.APIPrefix, info.APIGroup, info.APIVersion, parts = parts[0], parts[1], parts[2], parts[3:]
	} else if len(parts) >= 3 && parts[0] == "api" {
		info.APIPrefix, info.APIVersion, parts = parts[0], parts[1], parts[2:]
	} else {
		return info
	}
	info.IsResourceRequest = true
	info.Verb = map[string]string{"POST": "create", "GET": "get", "HEAD": "get", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}[method]
	if len(parts) > 1 && (parts[0] == "watch" || parts[0] == "proxy") {
		info.Verb, parts = parts[0], parts[1:]
	}
	if len(parts) > 1 && parts[0] == "namespaces" {
		if info.Namespace = parts[1]; len(parts) > 2 && parts[2] != "status" && parts[2] != "finalize" {
			parts = parts[2:]
		}
	}
	padded := append(slices.Clone(parts), "", "")
	info.Parts, info.Resource, info.Name, info.Subresource = parts, padded[0], padded[1], padded[2]
	if info.Name == "" && info.Verb == "delete" {
		info.Verb = "deletecollection"
	} else if info.Name == "" && info.Verb == "get" {
		if info.Verb = "list"; query.Has("watch") && !slices.Contains([]string{"0", "false"}, strings.ToLower(query.Get("watch"))) {
			info.Verb = "watch"
		}
		for term := range strings.SplitSeq(query.Get("fieldSelector"), ",") {
			if name, isName := strings.CutPrefix(term, "metadata.name="); isName {
				info.Name = strings.TrimPrefix(name, "=")
			}
		}
	}
	if slices.Contains([]string{"list", "watch", "deletecollection"}, info.Verb) {
		info.FieldSelector, info.LabelSelector = query.Get("fieldSelector"), query.Get("labelSelector")
	}
	return info
}
