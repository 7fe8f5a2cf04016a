# What a user of Tailscale's own operator may have.
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata: {name: tuned}
spec:
  metrics: {enable: true}
  statefulSet:
    pod:
      nodeSelector: {pool: edge}
      tailscaleContainer:
        image: tailscale/tailscale:stable
        env: [{name: TS_USERSPACE, value: "true"}, {name: HTTPS_PROXY, value: "http://proxy.example"}]
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyGroup
metadata: {name: front}
spec: {type: ingress, replicas: 3, proxyClass: tuned, hostnamePrefix: front}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyGroup
metadata: {name: out}
spec: {type: egress}
---
apiVersion: tailscale.com/v1alpha1
kind: Connector
metadata: {name: subnets}
spec: {subnetRouter: {advertiseRoutes: [10.0.0.0/8]}}
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
  namespace: default
  annotations: {tailscale.com/expose: "true", tailscale.com/hostname: db, tailscale.com/tags: "tag:db", tailscale.com/proxy-group: front}
spec: {selector: {app: postgres}, ports: [{port: 5432}]}
---
apiVersion: v1
kind: Service
metadata: {name: broker, namespace: default, labels: {tailscale.com/proxy-class: tuned, team: iot}}
spec: {type: LoadBalancer, loadBalancerClass: tailscale, selector: {app: broker}, ports: [{port: 1883, nodePort: 31883}]}
---
apiVersion: v1
kind: Service
metadata:
  name: nas
  namespace: default
  annotations: {tailscale.com/tailnet-fqdn: nas.example.ts.net, tailscale.com/proxy-group: out}
spec: {type: ExternalName, externalName: placeholder, ports: [{port: 445, targetPort: 99}]}
---
# The official operator takes only "true", so this one is not on the tailnet.
apiVersion: v1
kind: Service
metadata: {name: private, namespace: default, annotations: {tailscale.com/expose: "True"}}
spec: {selector: {app: private}, ports: [{port: 80}]}
