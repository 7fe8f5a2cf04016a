{{- /* Ingress proxies impersonate the first account to follow their backends, and proxies that serve pods the second to learn their callers' namespaces. So the operator need not write RBAC outside its own namespace. */ -}}
{{- range list "tailport.endpoint-reader" "tailport.pod-reader" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tailport.labels" $ | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
