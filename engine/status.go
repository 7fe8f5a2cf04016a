package main

import (
	"context"
	"reflect"
	"slices"
	"strings"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/health/healthmsg"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
)

// logsRequired is Tailscale's message when the tailnet has flow logs (the capability data-plane-audit-logs)
// and the device does not upload logs.
const logsRequired = "tailnet requires logging to be enabled"

// watchStatus calls report with each change of a device's status.
func watchStatus(ctx context.Context, client *local.Client, registering bool, report func(status)) error {
	bus, err := client.WatchIPNBus(ctx, ipn.NotifyInitialState|ipn.NotifyNoNetMap)
	if err != nil {
		return err
	}
	defer bus.Close()

	var last status
	login := login{registering: registering}
	for {
		notification, err := bus.Next()
		if err != nil {
			return err
		}
		if notification.ErrMessage != nil {
			login.lastError = *notification.ErrMessage
		}
		now, err := client.StatusWithoutPeers(ctx)
		if err != nil {
			return err
		}
		if now.HaveNodeKey && len(now.TailscaleIPs) > 0 {
			login.registering = false
		}
		if next := summarize(now, login); !reflect.DeepEqual(next, last) {
			last = next
			report(next)
		}
	}
}

// login is the login state that Tailscale's status does not include.
type login struct {
	registering bool   // the device has no profile yet, and depends on its auth key
	lastError   string // the control server's last error message
}

// summarize reduces Tailscale's status to what the proxy needs. phaseRefused makes the operator issue a new
// key, and control servers report their own failures in the same way as a bad key. So a login error counts
// as a refusal only while the device has no profile.
func summarize(now *ipnstate.Status, login login) status {
	s := status{Phase: phaseStarting}
	if now.Self != nil && len(now.TailscaleIPs) > 0 {
		s.ID = string(now.Self.ID)
		s.DNSName = strings.TrimSuffix(now.Self.DNSName, ".")
		s.Addresses = now.TailscaleIPs
		if now.Self.Tags != nil {
			s.Tags = now.Self.Tags.AsSlice()
		}
	}
	throttled := strings.Contains(login.lastError, "rate limited")
	switch {
	case hasWarning(now, logsRequired) || strings.Contains(login.lastError, logsRequired):
		s.Phase, s.Message = phaseFailed, "the tailnet has network flow logs, so its devices must upload logs; set the Helm value proxy.uploadLogs to true"
	case now.BackendState == ipn.NeedsMachineAuth.String():
		s.Phase = phaseNeedsApproval
	case hasWarning(now, healthmsg.LockedOut):
		s.Phase = phaseNeedsSignature
		s.Message = "tailscale lock sign " + now.Self.PublicKey.String()
	case now.BackendState == ipn.Running.String():
		s.Phase, s.NoRelay = phaseRunning, slices.ContainsFunc(now.Health, isRelayWarning)
	case now.BackendState == ipn.Stopped.String():
		s.Phase, s.Message = phaseFailed, login.lastError
	case login.registering && login.lastError != "" && !throttled:
		s.Phase, s.Message = phaseRefused, login.lastError
	case now.AuthURL != "", !login.registering && now.BackendState == ipn.NeedsLogin.String() && !hasValidKey(now):
		s.Phase, s.Message = phaseRefused, "the control server asks for a new login"
	default:
		s.Message = loginWarning(now)
	}
	return s
}

// hasValidKey reports whether the control server has accepted the node key. Tailscale still says NeedsLogin
// for a moment after that.
func hasValidKey(now *ipnstate.Status) bool {
	return len(now.TailscaleIPs) > 0 && now.Self != nil && (now.Self.KeyExpiry == nil || now.Self.KeyExpiry.After(time.Now()))
}

func hasWarning(now *ipnstate.Status, text string) bool {
	return slices.ContainsFunc(now.Health, func(warning string) bool { return strings.Contains(warning, text) })
}

// isRelayWarning matches Tailscale's warnings that it has no home relay, or cannot connect to it.
func isRelayWarning(warning string) bool {
	return strings.Contains(warning, "could not connect to") && strings.Contains(warning, "relay server")
}

// loginWarning returns the reason why the control server is unreachable, if it is known.
func loginWarning(now *ipnstate.Status) string {
	for _, warning := range now.Health {
		if _, cause, found := strings.Cut(warning, "The last login error was: "); found {
			return cause
		}
	}
	return ""
}
