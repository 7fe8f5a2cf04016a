# Guarded Ingresses that are refused, beside an open one on the same host.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: default}
spec: {type: ingress, allowedNamespaces: {}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: all, namespace: a, annotations: {tailport.dev/hostname: site}}
spec:
  ingressClassName: tailport
  defaultBackend: {service: {name: app, port: {number: 80}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: tags
  namespace: a
  annotations: {tailport.dev/hostname: site, tailport.dev/allow: tag:admin, tailport.dev/tags: tag:prod}
spec:
  ingressClassName: tailport
  rules:
    - http: {paths: [{path: "/tags", pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: pattern
  namespace: a
  annotations: {tailport.dev/hostname: site, tailport.dev/allow: tag:admin}
spec:
  ingressClassName: tailport
  rules:
    - http: {paths: [{path: "/admin(/|$)(.*)", pathType: ImplementationSpecific, backend: {service: {name: app, port: {number: 80}}}}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: nginx
  namespace: a
  annotations: {tailport.dev/hostname: site, nginx.ingress.kubernetes.io/auth-snippet: "deny all;"}
spec:
  ingressClassName: tailport
  rules:
    - http: {paths: [{path: "/sso", pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: a}
spec: {clusterIP: 10.96.0.1, selector: {app: app}, ports: [{port: 80}]}
