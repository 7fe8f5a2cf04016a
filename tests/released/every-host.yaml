# Every kind of host, in every way to write one. `cargo lab upgrade` applies this, and adds the endpoints and Secrets.
apiVersion: v1
kind: Namespace
metadata: {name: data}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyClass
metadata: {name: pinned}
spec:
  statefulSet:
    pod:
      labels: {team: data}
      tailscaleContainer: {image: "localhost/tailport:released"}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: pinned}
spec:
  type: ingress
  replicas: 1
  proxyClass: pinned
  allowedNamespaces: {}
  allowedTags: [tag:web]
  allowExternalBackends: true
  wireguardPorts: {port: 41000, endPort: 41009}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: second}
spec:
  type: ingress
  replicas: 1
  ephemeral: true
  allowExternalBackends: true
  controlServer: {loginServer: "http://login-server.test", credentialsSecret: second}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: out}
spec: {type: egress, allowedNamespaces: {}}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: kube}
spec:
  type: kube-apiserver
  replicas: 1
  kubeAPIServer: {mode: noauth, certificateSecret: certificate}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tcp-services
  namespace: tailport
  annotations:
    tags.tailport.dev/db: tag:db
    proxy-group.tailport.dev/far: second
data:
  db.80: data/echo:7000
  db.81: echo.data.svc.cluster.local:tcp::PROXY
  db.82: echo.data:7000::PROXYv2
  far.80: data/echo:7000
  retained.80: data/echo:7000
  "81": data/echo:7000
---
apiVersion: v1
kind: ConfigMap
metadata: {name: udp-services, namespace: tailport}
data:
  db.53: data/echo:udp
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: routes
  namespace: data
  labels: {tailport.dev/services: tcp}
  annotations: {tailport.dev/proxy-group: pinned, tailport.dev/tags: "tag:web"}
data:
  team.80: echo:7000
---
apiVersion: v1
kind: Service
metadata:
  name: echo
  namespace: data
  annotations: {tailport.dev/tcp-service-80: "7000", tailport.dev/udp-service-53: udp}
spec:
  ports: [{name: tcp, port: 7000}, {name: udp, port: 7000, protocol: UDP}]
---
apiVersion: v1
kind: Service
metadata:
  name: exposed
  namespace: data
  annotations: {tailport.dev/expose: "true", tailport.dev/hostname: annotated, tailport.dev/proxy-protocol: v1}
spec:
  ports: [{name: tcp, port: 80}]
---
apiVersion: v1
kind: Service
metadata: {name: balanced, namespace: data}
spec:
  type: LoadBalancer
  loadBalancerClass: tailport.dev/tailnet
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [100.64.0.0/10]
  ports: [{name: tcp, port: 80}]
---
apiVersion: v1
kind: Service
metadata:
  name: laptop
  namespace: data
  annotations: {tailport.dev/tailnet-target: laptop}
spec:
  ports: [{port: 80, targetPort: 7000}]
