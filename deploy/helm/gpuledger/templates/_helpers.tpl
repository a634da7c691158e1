{{- define "gpuledger.selector" -}}
app.kubernetes.io/name: gpuledger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuledger.labels" -}}
{{ include "gpuledger.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* The schema could only show a pattern, and these say what to give. */}}
{{- define "gpuledger.check" -}}
{{- if not .Values.image }}
{{- fail "Set image to the image that you built from deploy/agent.Containerfile." }}
{{- end }}
{{- if not (regexMatch "^(https://[^/ ]|http://(127\\.[0-9.]+|localhost)(:|/|$))" .Values.server) }}
{{- fail "Set server to the gpuledger server's https URL, as the nodes reach it." }}
{{- end }}
{{- if not (regexMatch "^[0-9a-f]{64}$" .Values.caPin) }}
{{- fail "Set caPin to the 64 hex digits after the last dot of any of the server's tokens. Do not give the whole token." }}
{{- end }}
{{- if not (regexMatch "^[A-Za-z0-9_.-]{1,100}$" .Values.mirror) }}
{{- fail "Set mirror to the name of this cluster's mirror on the server." }}
{{- end }}
{{- if and .Values.serverIssuer (not (contains "BEGIN CERTIFICATE" .Values.serverIssuer)) }}
{{- fail "serverIssuer must be a certificate in PEM. Give a file with --set-file." }}
{{- end }}
{{- end }}
