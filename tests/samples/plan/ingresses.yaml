# An open Ingress and a guarded one on one host, one with its own names and Secret, and one with Funnel.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: site, namespace: a, annotations: {tailport.dev/hostname: site}}
spec:
  ingressClassName: tailport
  tls: [{hosts: [site]}]
  rules:
    - http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}
          - {path: /rpc, pathType: Exact, backend: {service: {name: app, port: {name: grpc}}}}
          - {path: /gone, pathType: Prefix, backend: {service: {name: missing, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: admin, namespace: a, annotations: {tailport.dev/hostname: site, tailport.dev/allow: tag:admin}}
spec:
  ingressClassName: tailport
  tls: [{hosts: [site]}]
  rules:
    - http: {paths: [{path: /admin, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: shop, namespace: a}
spec:
  ingressClassName: tailport
  tls: [{hosts: [shop.example.com, "*.shop.example.com"], secretName: shop}]
  rules:
    - host: shop.example.com
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}
    - host: "*.shop.example.com"
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: public, namespace: a, annotations: {tailport.dev/funnel: "true"}}
spec:
  ingressClassName: tailport
  tls: [{hosts: [public]}]
  defaultBackend: {service: {name: app, port: {number: 80}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: plain, namespace: a}
spec:
  ingressClassName: tailport
  defaultBackend: {service: {name: app, port: {number: 80}}}
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: a}
spec: {clusterIP: 10.96.0.1, selector: {app: app}, ports: [{name: http, port: 80}, {name: grpc, port: 9000, appProtocol: kubernetes.io/h2c}]}
