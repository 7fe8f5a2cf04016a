{{- range $protocol, $routes := pick .Values "tcp" "udp" }}
{{- if $routes }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tailport-{{ $protocol }}-services
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tailport.labels" $ | nindent 4 }}
data:
  {{- range $key, $value := $routes }}
  {{- if kindIs "map" $value }}
  {{- /* `--set tcp.db.5432=...` splits the key at its dot. */}}
  {{- range $port, $target := $value }}
  {{ print $key "." $port | quote }}: {{ $target | default "" | toString | quote }}
  {{- end }}
  {{- else }}
  {{ $key | quote }}: {{ $value | default "" | toString | quote }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
