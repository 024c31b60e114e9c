{{/* Short enough for the longest suffix. */}}
{{- define "feedline.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "feedline.secret" -}}
{{ .Values.existingSecret | default (printf "%s-tokens" (include "feedline.name" .)) }}
{{- end }}

{{- define "feedline.host" -}}
{{ include "feedline.name" . }}-coordinator.{{ .Release.Namespace }}
{{- end }}

{{/* A release that is upgraded with --reuse-values has no `tls`. */}}
{{- define "feedline.tlsSecret" -}}
{{- if and (.Values.tls).mutual (not (.Values.tls).secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- (.Values.tls).secret | default "" }}
{{- end }}

{{- define "feedline.tlsFlags" -}}
- --tls-cert=/tls/tls.crt
- --tls-key=/tls/tls.key
{{- if .Values.tls.mutual }}
- --tls-ca=/tls/ca.crt
{{- end }}
{{- end }}

{{/* These take a list of the top context and a component, a token's name, or a component's values. */}}
{{- define "feedline.labels" -}}
app.kubernetes.io/name: feedline
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "feedline.token" -}}
- name: FEEDLINE_{{ last . | upper | replace "-" "_" }}
  valueFrom:
    secretKeyRef: {name: {{ include "feedline.secret" (first .) | quote }}, key: {{ last . }}}
{{- end }}

{{- define "feedline.pod" -}}
automountServiceAccountToken: false
# Those variables could pass for Feedline's own.
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{- define "feedline.scrape" -}}
prometheus.io/scrape: "true"
prometheus.io/port: "9460"
{{- end }}

{{- define "feedline.env" -}}
- {name: FEEDLINE_HEALTH_LISTEN, value: ":7470"}
- {name: FEEDLINE_METRICS_LISTEN, value: "0.0.0.0:9460"}
- {name: FEEDLINE_LOG_LEVEL, value: {{ .Values.logLevel | quote }}}
{{ include "feedline.token" (list . "token") }}
{{ include "feedline.token" (list . "worker-token") }}
{{- end }}

{{- define "feedline.container" -}}
{{ include "feedline.confined" . }}
startupProbe:
  grpc: {port: 7470, service: liveness}
  periodSeconds: 1
  failureThreshold: 60
readinessProbe:
  grpc: {port: 7470}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  grpc: {port: 7470, service: liveness}
  timeoutSeconds: 5
{{- end }}

{{- define "feedline.confined" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}
