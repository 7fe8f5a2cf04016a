apiVersion: tailscale.com/v1alpha1
kind: Recorder
metadata: {name: sessions}
---
apiVersion: tailscale.com/v1alpha1
kind: Connector
metadata: {name: apps}
spec: {replicas: 0}
---
apiVersion: v1
kind: Service
metadata: {name: nas, annotations: {tailscale.com/tailnet-ip: 100.64.0.9}}
spec: {type: ExternalName, externalName: placeholder}
---
apiVersion: v1
kind: Service
metadata: {name: classless, annotations: {tailscale.com/hostname: a}}
spec: {type: LoadBalancer, ports: [{port: 80}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: other, annotations: {tailscale.com/funnel: "true"}}
spec: {ingressClassName: inside}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: guarded, annotations: {nginx.ingress.kubernetes.io/auth-url: "https://auth.example"}}
spec: {ingressClassName: tailscale}
---
apiServerProxyConfig: {mode: "true"}
---
script: |
  set -e
  kubectl annotate service web tailscale.com/expose=true
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: unserved, annotations: {kubernetes.io/ingress.class: tailscale}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: wiki}
spec: {ingressClassName: tailscale, tls: [{hosts: [wiki]}], rules: [{host: wiki}, {host: admin}]}
---
pattern: {X(tailscale.com/funnel): "null"}
service: {loadBalancerClass: "${CLASS:=tailscale}"}
#> note 1 adopt --kind recorder
#> unsupported 5 no replicas
#> unsupported 12 only the ports that a Service lists
#> unsupported 17 default load balancer
#> unsupported 23 --ingress-class inside
#> unsupported 27 auth-url
#> unsupported 30 kube-apiserver
#> unsupported 34 write tailport.dev/expose in place of tailscale.com/expose
#> unsupported 38 reads only ingressClassName
#> unsupported 43 ignores the rule for admin
#> unsupported 45 write tailport.dev/funnel
#> unsupported 46 write the class tailport.dev/tailnet
