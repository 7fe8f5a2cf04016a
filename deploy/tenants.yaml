# Two teams on one group. Each has its own names, and only billing may use tag:billing.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: teams}
spec:
  type: ingress
  replicas: 1
  allowedNamespaces:
    matchExpressions: [{key: team, operator: Exists}]
  tenants:
    - namespaceSelector: {matchLabels: {team: billing}}
      hostnames: [$(namespace)-*, invoices]
      tags: [tag:billing]
      maxHosts: 20
    - namespaceSelector: {}
      hostnames: [$(namespace)-*]
      maxHosts: 5
      maxRoutes: 50
---
apiVersion: v1
kind: Namespace
metadata: {name: billing, labels: {team: billing}}
---
apiVersion: v1
kind: Namespace
metadata: {name: search, labels: {team: search}}
---
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: billing
  annotations: {tailport.dev/expose: "true", tailport.dev/proxy-group: teams, tailport.dev/hostname: invoices}
spec:
  selector: {app: web}
  ports: [{port: 8080}]
---
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: search
  annotations: {tailport.dev/expose: "true", tailport.dev/proxy-group: teams}
spec:
  selector: {app: web}
  ports: [{port: 8080}]
