# What came after the first release. `cargo lab upgrade` applies this after every-host.yaml, and adds the Service
# data/web and the Secret data/shop-tls. The laptop belongs to lab@tailnet.test and has no tag.
apiVersion: v1
kind: ConfigMap
metadata:
  name: guarded
  namespace: data
  labels: {tailport.dev/services: tcp}
  annotations:
    tailport.dev/tls-secret: shop-tls
    allow.tailport.dev/vault.80: "*@tailnet.test, cap:example.com/cap/vault"
    allow.tailport.dev/vault.81: tag:admin
data:
  vault.80: echo:7000
  vault.81: echo:7000
  vault.443: web:8001::HTTPS
  vault.8080: web:8001::HTTP
  vault.8883: echo:7000::TLS
---
# An open site with a TLS Secret, and a redirect on port 80.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop
  namespace: data
  annotations: {tailport.dev/app-capabilities: example.com/cap/shop}
spec:
  ingressClassName: tailport
  tls: [{hosts: [shop.example.test], secretName: shop-tls}]
  defaultBackend: &web {service: {name: web, port: {number: 8001}}}
  rules:
    - host: shop.example.test
      http:
        paths:
          - {path: /, pathType: Prefix, backend: *web}
          - {path: /health, pathType: Exact, backend: *web}
    - host: "*.shop.example.test"
      http:
        paths: [{path: /, pathType: Prefix, backend: *web}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop-admin
  namespace: data
  annotations: {tailport.dev/allow: "tag:admin"}
spec:
  ingressClassName: tailport
  tls: [{hosts: [shop.example.test], secretName: shop-tls}]
  rules:
    - host: shop.example.test
      http:
        paths: [{path: /admin, pathType: Prefix, backend: {service: {name: web, port: {number: 8001}}}}]
---
# Its list is invalid, so it is refused, and its path is closed.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop-refused
  namespace: data
  annotations: {tailport.dev/allow: admins}
spec:
  ingressClassName: tailport
  tls: [{hosts: [shop.example.test], secretName: shop-tls}]
  rules:
    - host: shop.example.test
      http:
        paths: [{path: /billing, pathType: Prefix, backend: {service: {name: web, port: {number: 8001}}}}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: portal
  namespace: data
  annotations: {tailport.dev/hostname: portal, tailport.dev/allow: "*@tailnet.test"}
spec:
  gatewayClassName: tailport
  listeners:
    - {name: http, protocol: HTTP, port: 80}
    - {name: https, protocol: HTTPS, port: 443, hostname: "*.example.test", tls: {certificateRefs: [{name: shop-tls}]}}
    - {name: tls, protocol: TLS, port: 443, hostname: raw.test, tls: {mode: Passthrough}}
    - {name: tcp, protocol: TCP, port: 7000}
    - {name: udp, protocol: UDP, port: 53}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: portal, namespace: data}
spec:
  parentRefs: [{name: portal}]
  rules:
    - backendRefs: [{name: web, port: 8001, weight: 3}, {name: web, port: 8001, weight: 1}]
      timeouts: {request: 10s}
      filters:
        - {type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: X-Team, value: data}], remove: [X-Debug]}}
        - {type: ResponseHeaderModifier, responseHeaderModifier: {add: [{name: X-Served-By, value: portal}]}}
    - matches: [{path: {type: Exact, value: /old}}]
      filters: [{type: RequestRedirect, requestRedirect: {statusCode: 301, path: {type: ReplaceFullPath, replaceFullPath: /new}}}]
    - matches: [{path: {value: /api}, method: GET, headers: [{name: X-Version, value: "2"}], queryParams: [{name: debug, value: "1"}]}]
      backendRefs: [{name: web, port: 8001}]
      filters:
        - {type: URLRewrite, urlRewrite: {hostname: api.internal, path: {type: ReplacePrefixMatch, replacePrefixMatch: /v2}}}
        - {type: RequestMirror, requestMirror: {backendRef: {name: web, port: 8001}, percent: 10}}
        - {type: CORS, cors: {allowOrigins: ["https://shop.example.test"], allowMethods: [GET], maxAge: 5}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: portal-admin
  namespace: data
  annotations: {tailport.dev/allow: "tag:admin"}
spec:
  parentRefs: [{name: portal}]
  rules: [{matches: [{path: {value: /admin}}], backendRefs: [{name: web, port: 8001}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {name: portal, namespace: data}
spec:
  parentRefs: [{name: portal, sectionName: https}]
  hostnames: [grpc.example.test]
  rules: [{matches: [{method: {service: shop.Orders, method: List}}], backendRefs: [{name: web, port: 8001}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: TLSRoute
metadata: {name: portal, namespace: data}
spec:
  parentRefs: [{name: portal, sectionName: tls}]
  hostnames: [raw.test]
  rules: [{backendRefs: [{name: echo, port: 7000}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: TCPRoute
metadata: {name: portal, namespace: data}
spec:
  parentRefs: [{name: portal, sectionName: tcp}]
  rules: [{backendRefs: [{name: echo, port: 7000}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: UDPRoute
metadata: {name: portal, namespace: data}
spec:
  parentRefs: [{name: portal, sectionName: udp}]
  rules: [{backendRefs: [{name: echo, port: 7000}]}]
---
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: office}
spec:
  subnetRouter: {advertiseRoutes: [192.0.2.0/24]}
  exitNode: true
