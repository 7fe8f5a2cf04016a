{{- /* Egress proxies impersonate this account to learn their callers' namespaces. So the operator need not write RBAC outside its own namespace. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport.pod-reader
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
automountServiceAccountToken: false
