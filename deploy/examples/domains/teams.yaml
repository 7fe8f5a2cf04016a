# Two teams, each with a web server under its own name.
apiVersion: v1
kind: Namespace
metadata: {name: prod}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: prod, labels: {app: api}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: api
      image: busybox:1
      command: [sh, -c, "echo This is prod > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: prod}
spec:
  selector: {app: api}
  ports: [{name: http, port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: api
  namespace: prod
  annotations: {tailport.dev/in-cluster: "true"}
spec:
  ingressClassName: tailport
  rules:
    - host: api.prod.corp.example
      http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: api, port: {name: http}}}}]
---
apiVersion: v1
kind: Namespace
metadata: {name: staging}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: staging, labels: {app: api}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: api
      image: busybox:1
      command: [sh, -c, "echo This is staging > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: staging}
spec:
  selector: {app: api}
  ports: [{name: http, port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: api
  namespace: staging
  annotations: {tailport.dev/in-cluster: "true"}
spec:
  ingressClassName: tailport
  rules:
    - host: api.staging.corp.example
      http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: api, port: {name: http}}}}]
