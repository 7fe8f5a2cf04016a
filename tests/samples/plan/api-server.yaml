# An API server group, and a line that asks for its name.
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: kube}
spec: {type: kube-apiserver, kubeAPIServer: {mode: noauth, hostname: api}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: tcp-services, namespace: tailport}
data: {api.80: "a/app:80"}
---
apiVersion: v1
kind: Service
metadata: {name: app, namespace: a}
spec: {clusterIP: 10.96.0.1, selector: {app: app}, ports: [{port: 80}]}
