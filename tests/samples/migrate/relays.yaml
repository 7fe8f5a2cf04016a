apiVersion: tailscale.com/v1alpha1
kind: PeerRelay
metadata: {name: hub}
spec: {replicas: 2, proxyClass: open, service: {port: 4000}}
---
apiVersion: tailscale.com/v1alpha1
kind: Connector
metadata: {name: apps}
spec: {appConnector: {routes: [192.0.2.0/24]}, proxyClass: open}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata: {name: open}
spec:
  staticEndpoints: {nodePort: {ports: [{port: 31000, endPort: 31009}]}}
  statefulSet: {pod: {tailscaleContainer: {livenessProbe: {}}}}
#=== becomes
apiVersion: tailport.dev/v1alpha1
kind: PeerRelay
metadata: {name: hub}
spec: {replicas: 2, service: {port: 4000}, proxyGroup: open-hosts}
---
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: apps}
spec: {appConnector: {routes: [192.0.2.0/24]}, approveRoutes: false, proxyGroup: open-hosts}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyClass
metadata: {name: open}
spec:
  staticEndpoints: {nodePort: {ports: [{port: 31000, endPort: 31009}]}}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata:
  name: open-hosts
spec:
  allowedNamespaces: {}
  proxyClass: open
  type: ingress
#> note 1 new load balancers
#> note 6 approveRoutes
#> note 16 livenessProbe
#> note 11 open-hosts
