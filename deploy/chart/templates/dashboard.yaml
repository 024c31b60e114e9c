{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "feedline.name" . }}-dashboard
  labels: {grafana_dashboard: "1"}
data:
  feedline.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
