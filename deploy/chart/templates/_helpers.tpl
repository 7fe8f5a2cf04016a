{{/* A cluster has one installation, so object names do not include the release name.
A name with a dot cannot conflict with a ProxyGroup's objects, which are called tailport-<group>. */}}

{{- define "tailport.labels" -}}
app.kubernetes.io/name: tailport
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tailport.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Not empty in a dry run on a cluster without the CRDs, where Helm refuses a ProxyGroup. `helm template` knows no kinds
at all, not even v1/Namespace. A real install may list the kinds before it creates the CRDs, so only `lookup` finds them. */}}
{{- define "tailport.lacksCRDs" -}}
{{- $served := .Capabilities.APIVersions -}}
{{- if and .Release.IsInstall ($served.Has "v1/Namespace") (not ($served.Has "tailport.dev/v1alpha1/ProxyGroup")) -}}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "proxygroups.tailport.dev") }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* Renders a dict as a container's env list. */}}
{{- define "tailport.envList" -}}
{{- range $name, $value := . }}
- {name: {{ $name }}, value: {{ $value | toString | quote }}}
{{- end }}
{{- end }}

{{- define "tailport.proxyTemplate" -}}
{{- $proxy := .Values.proxy -}}
{{- $env := include "tailport.envList" (dict
  "TAILPORT_LOG_LEVEL" .Values.logLevel
  "TAILPORT_LOG_FORMAT" .Values.logFormat
  "TAILPORT_LOG_CONNECTIONS" $proxy.logConnections
  "TAILPORT_LOG_REQUESTS" $proxy.logRequests
  "TAILPORT_LEASE_DURATION" $proxy.leaseDuration
  "TAILPORT_REBALANCE_AFTER" $proxy.rebalanceAfter
  "TAILPORT_KEEPALIVE" $proxy.keepalive
  "TAILPORT_UDP_IDLE_TIMEOUT" $proxy.udpIdleTimeout
  "TAILPORT_MAX_CONNECTIONS_PER_HOST" (int $proxy.maxConnectionsPerHost)
  "TAILPORT_MAX_CONNECTIONS" (int $proxy.maxConnections)
  "TAILPORT_UPLOAD_LOGS" $proxy.uploadLogs
) | fromYamlArray -}}
{{- $labels := dict -}}
{{- range splitList "," .Values.azure.nsg.podSelector -}}
{{- $_ := set $labels (splitList "=" . | first | trim) (splitList "=" . | last | trim) -}}
{{- end -}}
{{- dict
  "hostNetworkLabels" $labels
  "watchNamespaces" (ternary list (append (default list .Values.watchNamespaces) .Release.Namespace) (empty .Values.watchNamespaces))
  "image" (include "tailport.image" .)
  "imagePullPolicy" .Values.image.pullPolicy
  "imagePullSecrets" .Values.imagePullSecrets
  "resources" $proxy.resources
  "env" (concat $env $proxy.env)
  | toJson -}}
{{- end }}

{{/* The metadata of the operator's pod and of each hook's. Arguments: root and component. */}}
{{- define "tailport.podMetadata" -}}
{{- $operator := .root.Values.operator -}}
labels: {{- merge (dict "app.kubernetes.io/component" .component) (include "tailport.labels" .root | fromYaml) (default dict $operator.podLabels) | toYaml | nindent 2 }}
{{- with $operator.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The pod spec of the operator and of each hook. Arguments: root, serviceAccount and args. */}}
{{- define "tailport.pod" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ .serviceAccount }}
enableServiceLinks: false
securityContext: {{ mergeOverwrite (dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault")) (default dict $values.operator.podSecurityContext) | toJson }}
nodeSelector: {{ mergeOverwrite (dict "kubernetes.io/os" "linux") (default dict $values.operator.nodeSelector) | toJson }}
{{- with $values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field := list "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "dnsPolicy" "dnsConfig" "hostAliases" "volumes" }}
{{- with get $values.operator $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
containers:
  - name: {{ first .args }}
    image: {{ include "tailport.image" .root | quote }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    args: {{ toJson .args }}
    resources: {{ toJson $values.operator.resources }}
    securityContext: {{ mergeOverwrite (dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL"))) (default dict $values.operator.securityContext) | toJson }}
    {{- with $values.operator.volumeMounts }}
    volumeMounts: {{ toJson . }}
    {{- end }}
    env:
      - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
      {{- include "tailport.envList" (dict
        "TCP_SERVICES_CONFIGMAP" $values.tcpServicesConfigMap
        "UDP_SERVICES_CONFIGMAP" $values.udpServicesConfigMap
        "TAILPORT_LOG_LEVEL" $values.logLevel
        "TAILPORT_LOG_FORMAT" $values.logFormat
        "TAILPORT_LOGIN_SERVER" $values.loginServer
        "TAILPORT_API_URL" $values.apiURL
        "TAILPORT_CREDENTIALS_SECRET" $values.credentialsSecret
        "TAILPORT_DEFAULT_TAGS" (join "," $values.defaultTags)
        "TAILPORT_SHARED_HOSTNAME" $values.sharedHostname
        "TAILPORT_DEVICE_RETENTION" $values.deviceRetention
        "TAILPORT_RECLAIM_NAMES" $values.reclaimNames
        "TAILPORT_RECLAIM_AFTER" $values.reclaimAfter
        "TAILPORT_WATCH_NAMESPACES" (join "," $values.watchNamespaces)
        "TAILPORT_INGRESS_CLASS" $values.ingressClass.name
        "TAILPORT_GATEWAY_CLASS" $values.gatewayClass.name
        "TAILPORT_SERVICE_RANGES" (join "," $values.cluster.serviceRanges)
        "TAILPORT_POD_RANGES" (join "," $values.cluster.podRanges)
        "TAILPORT_CLUSTER_DOMAIN" $values.cluster.domain
        "TAILPORT_CLUSTER_ID" $values.cluster.id
        "TAILPORT_OWN_TLS_SECRETS_ONLY" (not $values.readTLSSecrets)
        "TAILPORT_COMPAT_TUNACK" $values.compat.tunack
        "TAILPORT_COMPAT_INGRESS_NGINX" $values.compat.ingressNginx
        "TAILPORT_MIRROR_TCP" $values.mirror.tcp
        "TAILPORT_MIRROR_UDP" $values.mirror.udp
        "TAILPORT_MIRROR_CREATE" $values.mirror.create
        "TAILPORT_DEFAULT_PROXY_CLASS" $values.defaultProxyClass
        "TAILPORT_ALLOW_IMPERSONATION" $values.apiServerProxy.allowImpersonation
        "TAILPORT_DNS_CONFIGMAP" $values.dns.configMap
        "TAILPORT_DNS_TRUSTED_NAMESPACES" (join "," $values.dns.trustedNamespaces)
        "TAILPORT_EDGE_NODES" $values.edgeNodes.enabled
        "TAILPORT_EDGE_SELECTOR" $values.edgeNodes.selector
        "TAILPORT_EDGE_PROXY_GROUP" $values.edgeNodes.proxyGroup
        "TAILPORT_RESYNC_PERIOD" $values.operator.resyncPeriod
        "TAILPORT_LEADER_LEASE_DURATION" $values.operator.leaderElection.leaseDuration
        "TAILPORT_LEADER_RENEW_DEADLINE" $values.operator.leaderElection.renewDeadline
        "TAILPORT_LEADER_RETRY_PERIOD" $values.operator.leaderElection.retryPeriod
        "TAILPORT_PROXY_TEMPLATE" (include "tailport.proxyTemplate" .root)
      ) | trim | nindent 6 }}
      {{- if $values.azure.nsg.enabled }}
      {{- include "tailport.envList" (dict
        "TAILPORT_AZURE" (omit $values.azure "nsg" | toJson)
        "TAILPORT_AZURE_POD_SELECTOR" $values.azure.nsg.podSelector
        "TAILPORT_AZURE_SOURCE_PREFIXES" (join "," $values.azure.nsg.sourcePrefixes)
      ) | trim | nindent 6 }}
      {{- end }}
      {{- range $values.operator.env }}
      - {{ toJson . }}
      {{- end }}
{{- end }}

{{/* A Role or ClusterRole, and its binding. Arguments: root, name, serviceAccount and rules.
Optional arguments: annotations, and namespace, which makes it a Role. */}}
{{- define "tailport.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") -}}
{{- $metadata := merge (pick . "name" "namespace" "annotations") (dict "labels" (include "tailport.labels" .root | fromYaml)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .serviceAccount }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}
