apiVersion: v2
name: tailport
description: Puts Kubernetes Services on a Tailscale or Headscale tailnet
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [tailscale, headscale, tcp, udp, operator]
