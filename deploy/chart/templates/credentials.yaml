{{- $keys := dict "clientId" "client_id" "clientSecret" "client_secret" "audience" "audience" "apiKey" "api_key" "authKey" "auth_key" "user" "user" "caCert" "ca.crt" }}
{{- if .Values.credentials | values | compact }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Values.credentialsSecret | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
data:
  {{- range $name, $value := .Values.credentials }}
  {{- if $value }}
  {{ get $keys $name }}: {{ $value | toString | b64enc }}
  {{- end }}
  {{- end }}
{{- end }}
