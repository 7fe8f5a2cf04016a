# Generated from the chart by deploy/render. Apply the CRDs and namespace.yaml first.
---
# Source: tailport/templates/operator.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
---
# Source: tailport/templates/readers.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport.endpoint-reader
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
automountServiceAccountToken: false
---
# Source: tailport/templates/readers.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport.pod-reader
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
automountServiceAccountToken: false

---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport
rules:
  - {apiGroups: [tailport.dev], resources: [proxygroups], verbs: [get, list, watch, patch]}
  - {apiGroups: [tailport.dev], resources: [connectors, peerrelays, proxyclasses], verbs: [get, list, watch]}
  - {apiGroups: [tailport.dev], resources: [connectors/status, peerrelays/status, proxygroups/status, proxyclasses/status], verbs: [update]}
  - {apiGroups: [networking.k8s.io], resources: [ingressclasses], verbs: [list, watch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gatewayclasses], verbs: [list, watch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gatewayclasses/status], verbs: [patch]}
  # A Connector needs the Service ranges, and the address of the cluster's DNS.
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [""], resources: [services], resourceNames: [kube-dns], verbs: [get]}
  # Namespace labels are matched against allowedNamespaces.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Node addresses are needed for static endpoints and edge nodes.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.zone-reader
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.sources
rules:
  - {apiGroups: [""], resources: [configmaps, services], verbs: [list, watch]}
  # A user's Service is patched only to release a load balancer's NodePorts.
  - {apiGroups: [""], resources: [services, services/status], verbs: [patch]}
  # For the Service that carries a Gateway's infrastructure labels.
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  # For a Service that gives each of its pods a host.
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses/status], verbs: [patch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gateways, listenersets, httproutes, grpcroutes, tlsroutes, tcproutes, udproutes, backendtlspolicies, referencegrants], verbs: [list, watch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gateways/status, listenersets/status, httproutes/status, grpcroutes/status, tlsroutes/status, tcproutes/status, udproutes/status, backendtlspolicies/status], verbs: [patch]}
  # The operator watches only the Secrets that routes name, but RBAC cannot know those in advance.
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch, delete]}
  # OpenShift requires this for a slice that lists pods' addresses.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices/restricted], verbs: [create]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.pod-reader
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.endpoint-reader
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tailport}
subjects:
  - {kind: ServiceAccount, name: tailport, namespace: "tailport"}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.zone-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tailport.zone-reader}
subjects:
  - {kind: ServiceAccount, name: tailport.endpoint-reader, namespace: "tailport"}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.sources
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tailport.sources}
subjects:
  - {kind: ServiceAccount, name: tailport, namespace: "tailport"}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.pod-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tailport.pod-reader}
subjects:
  - {kind: ServiceAccount, name: tailport.pod-reader, namespace: "tailport"}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.endpoint-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tailport.endpoint-reader}
subjects:
  - {kind: ServiceAccount, name: tailport.endpoint-reader, namespace: "tailport"}
---
# Source: tailport/templates/keys.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tailport.access
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["tailport-keys:http"], verbs: [create]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport
  namespace: tailport
rules:
  - {apiGroups: [tailport.dev], resources: [tailnethosts], verbs: [get, list, watch, create, update, delete, deletecollection]}
  - {apiGroups: [tailport.dev], resources: [tailnethosts/status], verbs: [update]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # For a ProxyClass that asks for a ServiceMonitor.
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors], verbs: [list, create, patch, delete]}
  # The Services for edge nodes, static endpoints and metrics.
  - {apiGroups: [""], resources: [services], verbs: [create, update, patch, delete, deletecollection]}
  # Each ProxyGroup's StatefulSet and related objects.
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [list, watch, create, patch, deletecollection]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch, create, patch, deletecollection]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch, deletecollection]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [list, watch, create, patch, deletecollection]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
  # To set an owner reference on an existing object, Kubernetes requires permission to delete it.
  - {apiGroups: ["", apps, policy, rbac.authorization.k8s.io], resources: [serviceaccounts, statefulsets, poddisruptionbudgets, roles, rolebindings], verbs: [delete]}
  # The operator's own token, for workload identity federation.
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [tailport], verbs: [create]}
  # The operator passes this on to the proxies.
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [tailport.endpoint-reader, tailport.pod-reader], verbs: [impersonate]}
  # Groups are not Ready during the operator's own rollout.
  - {apiGroups: [apps], resources: [deployments], resourceNames: [tailport], verbs: [list, watch]}
  # The uninstall Job stops the operator.
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [tailport], verbs: [patch]}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.dns
  namespace: tailport
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["tailport-hosts"], verbs: ["list","watch","update"]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
---
# Source: tailport/templates/keys.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tailport.access
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tailport.access}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]

---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport
  namespace: tailport
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tailport}
subjects:
  - {kind: ServiceAccount, name: tailport, namespace: "tailport"}
---
# Source: tailport/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: tailport
    app.kubernetes.io/version: 0.2.0
  name: tailport.dns
  namespace: tailport
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tailport.dns}
subjects:
  - {kind: ServiceAccount, name: tailport, namespace: "tailport"}

---
# Source: tailport/templates/keys.yaml
apiVersion: v1
kind: Service
metadata:
  name: tailport-keys
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
spec:
  selector:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/component: operator
  ports: [{name: http, port: 80, targetPort: public}]
---
# Source: tailport/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailport
  namespace: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tailport
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/instance: tailport
        app.kubernetes.io/managed-by: Helm
        app.kubernetes.io/name: tailport
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: tailport
      enableServiceLinks: false
      securityContext: {"runAsNonRoot":true,"seccompProfile":{"type":"RuntimeDefault"}}
      nodeSelector: {"kubernetes.io/os":"linux"}
      containers:
        - name: operator
          image: "localhost/tailport:0.2.0"
          imagePullPolicy: IfNotPresent
          args: ["operator"]
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"10m","memory":"32Mi"}}
          securityContext: {"allowPrivilegeEscalation":false,"capabilities":{"drop":["ALL"]},"readOnlyRootFilesystem":true}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: TAILPORT_ALLOW_IMPERSONATION, value: "false"}
            - {name: TAILPORT_API_URL, value: ""}
            - {name: TAILPORT_CLUSTER_DOMAIN, value: ""}
            - {name: TAILPORT_CLUSTER_ID, value: ""}
            - {name: TAILPORT_COMPAT_INGRESS_NGINX, value: "false"}
            - {name: TAILPORT_COMPAT_TUNACK, value: "false"}
            - {name: TAILPORT_CREDENTIALS_SECRET, value: "tailport-credentials"}
            - {name: TAILPORT_DEFAULT_PROXY_CLASS, value: ""}
            - {name: TAILPORT_DEFAULT_TAGS, value: "tag:k8s"}
            - {name: TAILPORT_DEVICE_RETENTION, value: "72h"}
            - {name: TAILPORT_DNS_CONFIGMAP, value: "tailport-hosts"}
            - {name: TAILPORT_DNS_TRUSTED_NAMESPACES, value: ""}
            - {name: TAILPORT_EDGE_NODES, value: "false"}
            - {name: TAILPORT_EDGE_PROXY_GROUP, value: ""}
            - {name: TAILPORT_EDGE_SELECTOR, value: "tailport.dev/edge=true"}
            - {name: TAILPORT_GATEWAY_CLASS, value: "tailport"}
            - {name: TAILPORT_INGRESS_CLASS, value: "tailport"}
            - {name: TAILPORT_LEADER_LEASE_DURATION, value: "15s"}
            - {name: TAILPORT_LEADER_RENEW_DEADLINE, value: "10s"}
            - {name: TAILPORT_LEADER_RETRY_PERIOD, value: "2s"}
            - {name: TAILPORT_LOGIN_SERVER, value: ""}
            - {name: TAILPORT_LOG_FORMAT, value: "text"}
            - {name: TAILPORT_LOG_LEVEL, value: "info"}
            - {name: TAILPORT_MIRROR_CREATE, value: "false"}
            - {name: TAILPORT_MIRROR_TCP, value: ""}
            - {name: TAILPORT_MIRROR_UDP, value: ""}
            - {name: TAILPORT_OWN_TLS_SECRETS_ONLY, value: "false"}
            - {name: TAILPORT_POD_RANGES, value: ""}
            - {name: TAILPORT_PROXY_TEMPLATE, value: "{\"env\":[{\"name\":\"TAILPORT_KEEPALIVE\",\"value\":\"2m\"},{\"name\":\"TAILPORT_LEASE_DURATION\",\"value\":\"8s\"},{\"name\":\"TAILPORT_LOG_CONNECTIONS\",\"value\":\"false\"},{\"name\":\"TAILPORT_LOG_FORMAT\",\"value\":\"text\"},{\"name\":\"TAILPORT_LOG_LEVEL\",\"value\":\"info\"},{\"name\":\"TAILPORT_LOG_REQUESTS\",\"value\":\"false\"},{\"name\":\"TAILPORT_MAX_CONNECTIONS\",\"value\":\"32768\"},{\"name\":\"TAILPORT_MAX_CONNECTIONS_PER_HOST\",\"value\":\"8192\"},{\"name\":\"TAILPORT_REBALANCE_AFTER\",\"value\":\"5m\"},{\"name\":\"TAILPORT_UDP_IDLE_TIMEOUT\",\"value\":\"1m\"},{\"name\":\"TAILPORT_UPLOAD_LOGS\",\"value\":\"false\"}],\"hostNetworkLabels\":{\"updateNSG\":\"true\"},\"image\":\"localhost/tailport:0.2.0\",\"imagePullPolicy\":\"IfNotPresent\",\"imagePullSecrets\":[],\"resources\":{\"limits\":{\"memory\":\"1Gi\"},\"requests\":{\"cpu\":\"50m\",\"memory\":\"128Mi\"}},\"watchNamespaces\":[]}"}
            - {name: TAILPORT_RECLAIM_AFTER, value: "1h"}
            - {name: TAILPORT_RECLAIM_NAMES, value: "false"}
            - {name: TAILPORT_RESYNC_PERIOD, value: "1m"}
            - {name: TAILPORT_SERVICE_RANGES, value: ""}
            - {name: TAILPORT_SHARED_HOSTNAME, value: "cluster"}
            - {name: TAILPORT_WATCH_NAMESPACES, value: ""}
            - {name: TCP_SERVICES_CONFIGMAP, value: "tcp-services"}
            - {name: UDP_SERVICES_CONFIGMAP, value: "udp-services"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: public, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 3

---
# Source: tailport/templates/ingress-class.yaml
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: "tailport"
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
spec:
  controller: tailport.dev/ingress

---
# Source: tailport/templates/default-group.yaml
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata:
  name: default
  labels:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/instance: tailport
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/managed-by: Helm
  annotations:
    # Argo CD then deletes the group before the operator, which must remove the group's finalizer.
    argocd.argoproj.io/sync-wave: "1"
spec:
  allowedNamespaces: {}
  type: ingress
