# An egress group, and Services that reach the tailnet through it.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: out}
spec: {type: egress, allowedNamespaces: {}}
---
apiVersion: v1
kind: Service
metadata: {name: nas, namespace: a, annotations: {tailport.dev/tailnet-target: nas.example.ts.net}}
spec: {clusterIP: 10.96.0.1, ports: [{name: web, port: 80, targetPort: 8080}, {name: dns, port: 53, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: selects, namespace: a, annotations: {tailport.dev/tailnet-target: 100.64.0.9}}
spec: {clusterIP: 10.96.0.2, selector: {app: app}, ports: [{port: 80}]}
