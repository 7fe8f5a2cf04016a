# What Headscale lacks: Tailscale Services, the tailnet's certificates and Funnel. `cargo lab upgrade` applies this last.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: many}
spec: {type: ingress, publishAs: Service, allowedNamespaces: {}, allowExternalBackends: true}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: published
  namespace: data
  labels: {tailport.dev/services: tcp}
  annotations: {tailport.dev/proxy-group: many, allow.tailport.dev/published.81: "tag:admin"}
data:
  published.80: echo:7000
  published.81: echo:7000
  published.443: web:8001::HTTPS
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: public
  namespace: data
  annotations: {tailport.dev/funnel: "true"}
spec:
  ingressClassName: tailport
  tls: [{hosts: [public]}]
  defaultBackend: {service: {name: web, port: {number: 8001}}}
