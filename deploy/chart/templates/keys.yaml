{{- /* Apps get the keys for identity tokens here. `tailport access` asks here too, and is told only about the objects whose UIDs it knows. */ -}}
apiVersion: v1
kind: Service
metadata:
  name: tailport-keys
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec:
  selector:
    app.kubernetes.io/name: tailport
    app.kubernetes.io/component: operator
  ports: [{name: http, port: 80, targetPort: public}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tailport.access
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["tailport-keys:http"], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tailport.access
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tailport.access}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
