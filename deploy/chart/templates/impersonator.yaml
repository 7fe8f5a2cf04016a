{{- if .Values.apiServerProxy.allowImpersonation }}
{{- /* The operator does not hold this right, so it cannot grant it. Groups in auth mode run as this account. */}}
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
