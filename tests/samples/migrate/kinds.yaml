apiVersion: tailscale.com/v1alpha1
kind: Connector
metadata: {name: office}
spec:
  replicas: 2
  hostnamePrefix: router
  tailnet: work
  subnetRouter: {advertiseRoutes: [10.0.0.0/8]}
---
apiVersion: tailscale.com/v1alpha1
kind: Tailnet
metadata: {name: work}
spec:
  credentials: {secretName: work-oauth}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyGroup
metadata: {name: front}
spec:
  type: ingress
  tailnet: work
---
apiVersion: tailscale.com/v1alpha1
kind: DNSConfig
metadata: {name: names}
spec: {nameserver: {}}
#=== becomes
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: office}
spec:
  proxyGroup: work
  subnetRouter: {advertiseRoutes: [10.0.0.0/8]}
  approveRoutes: false
  hostname: router-0
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: work}
spec:
  allowedNamespaces: {}
  controlServer:
    credentialsSecret: work-oauth
  type: ingress
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: front}
spec:
  type: ingress
  allowedNamespaces: {}
  controlServer:
    credentialsSecret: work-oauth
  publishAs: Service
---
# apiVersion: tailscale.com/v1alpha1
# kind: DNSConfig
# metadata: {name: names}
# spec: {nameserver: {}}
#> note 1 includeExposed
#> note 5 replicas is left out
#> note 10 copy the Secret "work-oauth"
#> note 16 scope services
#> note 23 dns.configMap
