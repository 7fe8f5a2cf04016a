# A Gateway with a ListenerSet, and a route of every kind.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: web, namespace: a}
spec:
  gatewayClassName: tailport
  allowedListeners: {namespaces: {from: Same}}
  listeners:
    - {name: http, protocol: HTTP, port: 80}
    - name: https
      protocol: HTTPS
      port: 443
      hostname: "*.example.com"
      tls: {certificateRefs: [{name: wildcard}]}
      allowedRoutes: {namespaces: {from: All}}
    - {name: tls, protocol: TLS, port: 8443, tls: {mode: Passthrough}}
    - {name: udp, protocol: UDP, port: 53}
---
apiVersion: gateway.networking.k8s.io/v1
kind: ListenerSet
metadata: {name: more, namespace: a}
spec:
  parentRef: {name: web}
  listeners: [{name: tcp, protocol: TCP, port: 5432}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: redirect, namespace: a}
spec:
  parentRefs: [{name: web, sectionName: http}]
  rules: [{filters: [{type: RequestRedirect, requestRedirect: {scheme: https, statusCode: 301}}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: app, namespace: a}
spec:
  parentRefs: [{name: web, sectionName: https}]
  hostnames: [app.example.com]
  rules:
    - matches: [{path: {value: /api}, method: GET, headers: [{name: version, value: "2"}], queryParams: [{name: q, value: x}]}]
      timeouts: {request: 10s, backendRequest: 5s}
      filters:
        - {type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /v2}}}
        - {type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: a, value: b}], remove: [c]}}
        - {type: ResponseHeaderModifier, responseHeaderModifier: {add: [{name: d, value: e}]}}
        - {type: CORS, cors: {allowOrigins: ["https://other.example.com"]}}
        - {type: RequestMirror, requestMirror: {backendRef: {name: app, port: 9000}, percent: 10}}
      backendRefs: [{name: app, port: 80, weight: 9}, {name: secure, namespace: b, port: 443, weight: 1}]
    - backendRefs: [{name: app, port: 80}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: admin, namespace: a, annotations: {tailport.dev/allow: tag:admin}}
spec:
  parentRefs: [{name: web, sectionName: https}]
  hostnames: [app.example.com]
  rules: [{matches: [{path: {value: /admin}}], backendRefs: [{name: app, port: 80}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {name: rpc, namespace: a}
spec:
  parentRefs: [{name: web, sectionName: https}]
  hostnames: [rpc.example.com]
  rules: [{matches: [{method: {service: shop.Cart, method: Add}}], backendRefs: [{name: app, port: 9000}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: TLSRoute
metadata: {name: passed, namespace: a}
spec:
  parentRefs: [{name: web, sectionName: tls}]
  hostnames: [secure.example.com]
  rules: [{backendRefs: [{name: app, port: 8443}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: TCPRoute
metadata: {name: sql, namespace: a}
spec:
  parentRefs: [{kind: ListenerSet, name: more}]
  rules: [{backendRefs: [{name: app, port: 5432}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: UDPRoute
metadata: {name: dns, namespace: a}
spec:
  parentRefs: [{name: web, sectionName: udp}]
  rules: [{backendRefs: [{name: app, port: 53}]}]
---
apiVersion: gateway.networking.k8s.io/v1beta1
kind: ReferenceGrant
metadata: {name: from-a, namespace: b}
spec:
  from: [{group: gateway.networking.k8s.io, kind: HTTPRoute, namespace: a}]
  to: [{group: "", kind: Service}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata: {name: secure, namespace: b}
spec:
  targetRefs: [{group: "", kind: Service, name: secure}]
  validation: {hostname: secure.example.com, wellKnownCACertificates: System}
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: a}
spec: {clusterIP: 10.96.0.1, selector: {app: app}, ports: [{name: http, port: 80}, {name: grpc, port: 9000}, {name: tls, port: 8443}, {name: sql, port: 5432}, {name: dns, port: 53, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: secure, namespace: b}
spec: {clusterIP: 10.96.0.2, selector: {app: secure}, ports: [{port: 443}]}
