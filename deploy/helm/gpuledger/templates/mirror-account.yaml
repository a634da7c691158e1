{{- if .Values.mirrorAccount.create }}
{{- $role := printf "%s-mirror-%s" .Release.Name .Release.Namespace }}
# No pod runs as this account. The gpuledger server holds its token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-mirror
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ .Release.Name }}-mirror
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ .Release.Name }}-mirror
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaims], verbs: [list, watch]}
  # The public keys that the agents' tokens are checked with.
  - {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
  {{- if has "cordon" .Values.mirrorAccount.may }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, create, delete]}
  {{- end }}
  {{- if has "stop" .Values.mirrorAccount.may }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}-mirror
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
