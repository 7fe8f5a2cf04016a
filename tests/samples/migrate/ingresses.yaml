apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: private}
spec: {controller: tailscale.com/ts-ingress}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: wiki
  annotations:
    tailscale.com/funnel: "true"
    tailscale.com/http-redirect: "true"
    tailscale.com/hostname: never-used
spec:
  ingressClassName: private
  tls:
    - hosts: [wiki.example.com]
      secretName: wiki-tls
  rules:
    - host: wiki.example.com
      http:
        paths:
          - {path: /docs, pathType: Exact, backend: {service: {name: wiki, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: plain}
spec:
  ingressClassName: 'tailscale'
  defaultBackend: {service: {name: wiki, port: {number: 80}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: grouped
  annotations: {tailscale.com/funnel: "true", tailscale.com/proxy-group: front, tailscale.com/http-endpoint: enabled}
spec:
  ingressClassName: tailscale
  tls: [{hosts: [grouped.example.ts.net]}]
  defaultBackend: {service: {name: wiki, port: {number: 80}}}
#=== becomes
# apiVersion: networking.k8s.io/v1
# kind: IngressClass
# metadata: {name: private}
# spec: {controller: tailscale.com/ts-ingress}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: wiki
  annotations:
    tailport.dev/funnel: "true"
    tailport.dev/http: redirect
spec:
  ingressClassName: tailport
  tls:
    - hosts: [wiki]
  rules:
    - host: wiki
      http:
        paths:
          - {path: /docs, pathType: Prefix, backend: {service: {name: wiki, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: plain, annotations: {tailport.dev/http: redirect}}
spec:
  ingressClassName: 'tailport'
  defaultBackend: {service: {name: wiki, port: {number: 80}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: grouped
  annotations: {tailport.dev/proxy-group: front, tailport.dev/http: serve}
spec:
  ingressClassName: tailport
  tls: [{hosts: [grouped]}]
  defaultBackend: {service: {name: wiki, port: {number: 80}}}
#> note 1 it is left out
#> note 13 tailscale.com/hostname has no effect
#> note 14 wiki.example.com is now wiki
#> note 14 Exact are now Prefix
#> note 18 secretName is left out
#> note 36 tailscale.com/funnel has no effect
#> note 37 grouped.example.ts.net is now grouped
#> note 0 allowFunnel: true
