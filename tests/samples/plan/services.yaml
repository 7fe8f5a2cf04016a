# Each way in which a Service asks for routes.
apiVersion: v1
kind: Service
metadata:
  name: exposed
  namespace: a
  annotations: {tailport.dev/expose: "true", tailport.dev/hostname: db, tailport.dev/proxy-protocol: v2}
spec: {clusterIP: 10.96.0.1, selector: {app: db}, ports: [{name: sql, port: 5432}, {name: dns, port: 53, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: balanced, namespace: a}
spec:
  type: LoadBalancer
  loadBalancerClass: tailport.dev/tailnet
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [100.64.0.0/24]
  clusterIP: 10.96.0.2
  selector: {app: balanced}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata:
  name: shared
  namespace: a
  annotations: {tailport.dev/tcp-service-2222: ssh, tailport.dev/udp-service-53: ssh}
spec: {clusterIP: 10.96.0.3, selector: {app: shared}, ports: [{name: ssh, port: 22}]}
---
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: a
  annotations:
    tailport.dev/expose: "true"
    tailport.dev/https: "443"
    tailport.dev/allow: ada@example.com
    tailport.dev/app-capabilities: example.com/cap/web
spec: {clusterIP: 10.96.0.4, selector: {app: web}, ports: [{port: 443, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: headless, namespace: a, annotations: {tailport.dev/expose: "true"}}
spec: {clusterIP: None, selector: {app: headless}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: typo, namespace: a, annotations: {tailport.dev/expose: "true", tailport.dev/alow: tag:admin}}
spec: {clusterIP: 10.96.0.5, selector: {app: typo}, ports: [{port: 80}]}
