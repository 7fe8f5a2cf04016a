{{- if .Values.apiServerProxy.allowImpersonation }}
{{- /* The operator may not impersonate, so it cannot grant that permission. ProxyGroups in auth mode use this ServiceAccount instead. */}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport.impersonator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
{{- include "tailport.grant" (dict
  "root" . "name" "tailport.impersonator" "serviceAccount" "tailport.impersonator"
  "rules" `- {apiGroups: [""], resources: [users, groups], verbs: [impersonate]}`
) }}
{{- end }}
