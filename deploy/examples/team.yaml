# A team's own ConfigMap and a load balancer, for one web server.
#   curl http://wiki/  and  curl http://example-team-public:8080/
apiVersion: v1
kind: Namespace
metadata: {name: example-team}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: example-team}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: web
          image: busybox:1
          command: [sh, -c, "echo Hello from the cluster > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: example-team}
spec:
  selector: {app: web}
  ports: [{name: http, port: 8080}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: routes
  namespace: example-team
  labels: {tailport.dev/services: tcp}
data:
  wiki.80: web:http
---
apiVersion: v1
kind: Service
metadata: {name: public, namespace: example-team}
spec:
  type: LoadBalancer
  loadBalancerClass: tailport.dev/tailnet
  allocateLoadBalancerNodePorts: false
  selector: {app: web}
  ports: [{name: http, port: 8080}]
