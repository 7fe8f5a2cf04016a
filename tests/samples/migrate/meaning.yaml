apiVersion: tailscale.com/v1alpha1
kind: Connector
metadata: {name: home}
spec:
  proxyClass: lan
  subnetRouter: {advertiseRoutes: [192.0.2.0/24, 0.0.0.0/0, "::/0"]}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata: {name: lan}
spec:
  statefulSet:
    pod:
      annotations: {k8s.v1.cni.cncf.io/networks: lan}
      tailscaleContainer:
        livenessProbe: {periodSeconds: 20}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop
  annotations:
    nginx.ingress.kubernetes.io/rewrite-target: /
spec:
  ingressClassName: tailscale
  tls: [{hosts: [shop.old-name.ts.net]}]
  rules:
    - host: shop.old-name.ts.net
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: front, port: {number: 80}}}}]}
    - http: {paths: [{path: /api, pathType: Prefix, backend: {service: {name: api, port: {number: 80}}}}]}
---
apiVersion: v1
kind: Service
metadata: {name: photos}
spec: {selector: {app: photos}, ports: [{name: https, port: 2283}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: photos}
spec: {ingressClassName: tailscale, defaultBackend: {service: {name: photos, port: {number: 2283}}}}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyGroup
metadata: {name: out}
spec: {type: egress}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyGroupPolicy
metadata: {name: none, namespace: guests}
spec: {egress: []}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: apps}
spec:
  values:
    ingress: {className: tailscale, tls: {secretName: gone}}
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: operator}
spec:
  values: |
    operatorConfig: {hostname: prod}
    apiServerProxyConfig: {mode: noauth}
#=== becomes
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: home}
spec:
  subnetRouter: {advertiseRoutes: [192.0.2.0/24]}
  approveRoutes: false
  exitNode: true
  proxyGroup: lan-hosts
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyClass
metadata: {name: lan}
spec:
  statefulSet:
    pod:
      annotations: {k8s.v1.cni.cncf.io/networks: lan}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata:
  name: lan-hosts
spec:
  allowedNamespaces: {}
  proxyClass: lan
  replicas: 1
  type: ingress
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop
spec:
  ingressClassName: tailport
  tls: [{hosts: [shop]}]
  rules:
    - http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: front, port: {number: 80}}}}]}
    - http: {paths: [{path: /api, pathType: Prefix, backend: {service: {name: api, port: {number: 80}}}}]}
---
apiVersion: v1
kind: Service
metadata: {name: photos}
spec: {selector: {app: photos}, ports: [{name: https, port: 2283}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: photos}
spec: {ingressClassName: tailscale, defaultBackend: {service: {name: photos, port: {number: 2283}}}}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: out}
spec: {type: egress, allowedNamespaces: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [guests]}]}}
---
# apiVersion: tailscale.com/v1alpha1
# kind: ProxyGroupPolicy
# metadata: {name: none, namespace: guests}
# spec: {egress: []}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: apps}
spec:
  values:
    ingress: {className: tailport, tls: {secretName: gone}}
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: operator}
spec:
  values: |
    operatorConfig: {hostname: prod}
    apiServerProxyConfig: {mode: noauth}
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata:
  name: prod
spec:
  kubeAPIServer:
    hostname: prod
    mode: noauth
  tags:
  - tag:k8s-operator
  type: kube-apiserver
#> unsupported 40 give the port appProtocol: http
#> note 6 now exitNode: true
#> note 1 includeExposed
#> note 16 livenessProbe is left out
#> note 8 lan-hosts has one replica
#> note 8 now use the new ProxyGroup lan-hosts
#> note 23 rewrite-target is left out
#> note 24 shop.old-name.ts.net is now shop
#> note 24 its rules now have no host
#> note 47 now part of the groups' allowedNamespaces
#> note 57 the chart may name a TLS Secret
#> note 65 now a ProxyGroup of type kube-apiserver
