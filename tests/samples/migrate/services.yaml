apiVersion: v1
kind: Service
metadata:
  name: postgres
  annotations:
    tailscale.com/expose: "true" # for the analysts
    tailscale.com/hostname: db
    tailscale.com/tags: tag:db
spec:
  selector: {app: postgres}
  ports: [{port: 5432}]
---
apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  type: LoadBalancer
  loadBalancerClass: tailscale
  selector: {app: broker}
  ports:
  - nodePort: 31883
    port: 1883
---
apiVersion: v1
kind: Service
metadata:
  name: nas
  annotations:
    tailscale.com/tailnet-fqdn: nas.example.ts.net
spec:
  type: ExternalName
  externalName: placeholder # the operator fills this in
  ports:
    - port: 445
      targetPort: 99
---
apiVersion: v1
kind: Service
metadata: {name: private, annotations: {tailscale.com/expose: "True"}}
spec: {selector: {app: private}, ports: [{port: 80}]}
#=== becomes
apiVersion: v1
kind: Service
metadata:
  name: postgres
  annotations:
    tailport.dev/expose: "true" # for the analysts
    tailport.dev/hostname: db
    tailport.dev/tags: tag:db
spec:
  selector: {app: postgres}
  ports: [{port: 5432}]
---
apiVersion: v1
kind: Service
metadata:
  name: broker
  annotations:
    tailport.dev/ip-mode: VIP
spec:
  type: LoadBalancer
  loadBalancerClass: tailport.dev/tailnet
  selector: {app: broker}
  ports:
  - port: 1883
  allocateLoadBalancerNodePorts: false
---
apiVersion: v1
kind: Service
metadata:
  name: nas
  annotations:
    tailport.dev/tailnet-target: nas.example.ts.net
spec:
  type: ClusterIP
  # the operator fills this in
  ports:
    - port: 445
---
apiVersion: v1
kind: Service
metadata: {name: private, annotations: {tailport.dev/expose: "false"}}
spec: {selector: {app: private}, ports: [{port: 80}]}
#> note 19 replace the Service
#> note 25 of type egress
#> note 40 takes "True" as false
#> note 0 allowedTags: ["tag:db"]
#> note 25 tailport.dev/allow-from
