# Routes that are refused or lack a backend, beside an open one.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: web, namespace: a}
spec: {gatewayClassName: tailport, listeners: [{name: http, protocol: HTTP, port: 80}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: all, namespace: a}
spec: {parentRefs: [{name: web}], rules: [{backendRefs: [{name: app, port: 80}]}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: pattern, namespace: a, annotations: {tailport.dev/allow: tag:admin}}
spec:
  parentRefs: [{name: web}]
  rules:
    - matches: [{path: {value: /admin}}, {path: {type: RegularExpression, value: "/api/v(?!0)[0-9]/admin"}}]
      backendRefs: [{name: app, port: 80}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: section, namespace: a, annotations: {tailport.dev/allow: tag:admin}}
spec:
  parentRefs: [{name: web, sectionName: htp}]
  rules: [{matches: [{path: {value: /section}}], backendRefs: [{name: app, port: 80}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: ungranted, namespace: a}
spec:
  parentRefs: [{name: web}]
  rules: [{matches: [{path: {value: /b}}], backendRefs: [{name: app, namespace: b, port: 80}]}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: stranger, namespace: b}
spec:
  parentRefs: [{name: web, namespace: a}]
  rules: [{matches: [{path: {value: /stranger}}], backendRefs: [{name: app, port: 80}]}]
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: a}
spec: {clusterIP: 10.96.0.1, selector: {app: app}, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: b}
spec: {clusterIP: 10.96.0.2, selector: {app: app}, ports: [{port: 80}]}
