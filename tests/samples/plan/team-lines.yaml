# Two teams' ConfigMaps, which ask for the same host, and for more than the group allows.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: default}
spec: {type: ingress, allowedNamespaces: {}, allowedTags: [tag:web]}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: routes
  namespace: a
  labels: {tailport.dev/services: tcp}
  annotations: {tags.tailport.dev/app: "tag:web", tags.tailport.dev/greedy: "tag:prod"}
data:
  app.80: app:80
  greedy.80: app:80
  other.80: b/app:80
  "8080": app:80
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: routes
  namespace: b
  labels: {tailport.dev/services: tcp}
  annotations: {tailport.dev/allow: tag:admin}
data:
  app.81: app:80
  own.80: app:80
  "8080": app:80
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
