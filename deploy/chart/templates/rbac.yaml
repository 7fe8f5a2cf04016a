{{- define "tailport.clusterRules" }}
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
{{- if .Values.azure.nsg.enabled }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- end }}

{{- define "tailport.sourceRules" }}
- {apiGroups: [""], resources: [configmaps, services], verbs: [list, watch]}
# A user's Service is patched only to release a load balancer's NodePorts.
- {apiGroups: [""], resources: [services, services/status], verbs: [patch]}
# For the Service that carries a Gateway's infrastructure labels.
- {apiGroups: [""], resources: [services], verbs: [create, delete]}
# For a Service that gives each of its pods a host.
- {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch]}
- {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}
- {apiGroups: [networking.k8s.io], resources: [ingresses/status], verbs: [patch]}
{{- $kinds := list "gateways" "listenersets" "httproutes" "grpcroutes" "tlsroutes" "tcproutes" "udproutes" "backendtlspolicies" }}
- {apiGroups: [gateway.networking.k8s.io], resources: [{{ join ", " $kinds }}, referencegrants], verbs: [list, watch]}
- {apiGroups: [gateway.networking.k8s.io], resources: [{{ join "/status, " $kinds }}/status], verbs: [patch]}
{{- if .Values.readTLSSecrets }}
# The operator watches only the Secrets that routes name, but RBAC cannot know those in advance.
- {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
{{- end }}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch, delete]}
# OpenShift requires this for a slice that lists pods' addresses.
- {apiGroups: [discovery.k8s.io], resources: [endpointslices/restricted], verbs: [create]}
{{- end }}

{{- define "tailport.ownRules" }}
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
{{- end }}

{{- define "tailport.configMapRules" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .name | quote }}], verbs: {{ toJson .verbs }}}
{{- if .create }}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
{{- end }}
{{- end }}

{{- $operator := dict "root" . "serviceAccount" "tailport" }}
{{- include "tailport.grant" (merge (dict "name" "tailport" "rules" (include "tailport.clusterRules" .)) $operator) }}
{{- include "tailport.grant" (merge (dict "name" "tailport" "namespace" .Release.Namespace "rules" (include "tailport.ownRules" .)) $operator) }}

{{- $sources := merge (dict "name" "tailport.sources" "rules" (include "tailport.sourceRules" .)) $operator }}
{{- $pods := dict "root" . "name" "tailport.pod-reader" "serviceAccount" "tailport.pod-reader" "rules" `- {apiGroups: [""], resources: [pods], verbs: [list, watch]}` }}
{{- $reader := dict "root" . "serviceAccount" "tailport.endpoint-reader" }}
{{- $slices := merge (dict "name" "tailport.endpoint-reader" "rules" `- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}`) $reader }}
{{- /* A proxy needs its node's zone for a Service's trafficDistribution. */}}
{{- include "tailport.grant" (merge (dict "name" "tailport.zone-reader" "rules" `- {apiGroups: [""], resources: [nodes], verbs: [get]}`) $reader) }}
{{- if .Values.watchNamespaces }}
{{- range append .Values.watchNamespaces .Release.Namespace | join "," | lower | splitList "," | uniq }}
{{- include "tailport.grant" (merge (dict "namespace" .) $sources) }}
{{- include "tailport.grant" (merge (dict "namespace" .) $pods) }}
{{- include "tailport.grant" (merge (dict "namespace" .) $slices) }}
{{- end }}
{{- else }}
{{- include "tailport.grant" $sources }}
{{- include "tailport.grant" $pods }}
{{- include "tailport.grant" $slices }}
{{- end }}

{{- /* A ConfigMap that a Helm value names can be in any namespace, so each gets its own Role. */}}
{{- $read := dict "verbs" (list "list" "watch") }}
{{- $write := dict "verbs" (list "list" "watch" "update") "create" .Values.mirror.create }}
{{- $named := dict "mirror-tcp" (list .Values.mirror.tcp $write) "mirror-udp" (list .Values.mirror.udp $write) }}
{{- $named = set $named "dns" (list .Values.dns.configMap (merge (dict "create" true) (omit $write "create"))) }}
{{- if .Values.watchNamespaces }}
{{- $named = merge $named (dict "tcp" (list .Values.tcpServicesConfigMap $read) "udp" (list .Values.udpServicesConfigMap $read)) }}
{{- end }}
{{- range $purpose, $entry := $named }}
{{- with first $entry }}
{{- $parts := prepend (splitList "/" .) $.Release.Namespace | reverse }}
{{- $rules := include "tailport.configMapRules" (merge (dict "name" (first $parts)) (last $entry)) }}
{{- include "tailport.grant" (merge (dict "name" (print "tailport." $purpose) "namespace" (index $parts 1) "rules" $rules) $operator) }}
{{- end }}
{{- end }}
