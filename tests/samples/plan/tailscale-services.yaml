# A group that publishes Tailscale Services.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: default}
spec: {type: ingress, publishAs: Service, sharedHosts: [web], allowedNamespaces: {}}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: a, annotations: {tailport.dev/expose: "true"}}
spec: {clusterIP: 10.96.0.2, selector: {app: db}, ports: [{port: 5432}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web, namespace: a}
spec:
  ingressClassName: tailport
  tls: [{hosts: [web]}]
  defaultBackend: {service: {name: app, port: {number: 80}}}
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: a}
spec: {clusterIP: 10.96.0.1, selector: {app: app}, ports: [{port: 80}]}
