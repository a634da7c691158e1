{{- include "gpuledger.check" . -}}
# This account has no rights. Its tokens only show the server which node a pod is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
automountServiceAccountToken: false
{{- with .Values.serverIssuer }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-issuer
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
data:
  issuer.pem: {{ quote . }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuledger.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (include "gpuledger.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}-agent
      enableServiceLinks: false
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- range list "priorityClassName" "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
      {{- if get $.Values . }}
      {{- pick $.Values . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - {{ printf "--server=%s" .Values.server | quote }}
            - --pod-token=/run/gpuledger-pod/token
            - --name=$(NODE_NAME)
            - --listen=$(NODE_ADDRESS)
            - --port={{ .Values.port }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            # A mount of the host's root would keep its volumes and the driver container busy.
            - name: GPULEDGER_HOST_ROOT
              value: /proc/1/root
            - name: GPULEDGER_DRIVER_ROOT
              value: {{ .Values.driverRoot | quote }}
            # NVIDIA's runtime must not mount today's driver files into the pod.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            {{- if .Values.serverIssuer }}
            - name: SSL_CERT_FILE
              value: /run/gpuledger-pod/issuer.pem
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: polls, containerPort: {{ .Values.port }}}
          # The agent listens once the server has accepted its token.
          readinessProbe:
            tcpSocket: {port: polls}
            periodSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: identity, mountPath: /run/gpuledger-pod, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuledger-agent}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: identity
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken:
                  path: token
                  audience: gpuledger/{{ .Values.mirror }}/{{ .Values.caPin }}
                  expirationSeconds: 600
              {{- if .Values.serverIssuer }}
              - configMap: {name: {{ .Release.Name }}-issuer}
              {{- end }}
        - name: state
          hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
