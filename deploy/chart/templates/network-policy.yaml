{{- if .Values.networkPolicy.enabled }}
{{- range $component, $port := dict "coordinator" 7460 "worker" 7461 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "feedline.name" $ }}-{{ $component }}
spec:
  podSelector:
    matchLabels: {{- include "feedline.labels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The workers are always listed, as a rule with no sources would admit everyone.
    - ports: [{port: {{ $port }}}]
      from:
        - podSelector:
            matchLabels: {{- include "feedline.labels" (list $ "worker") | nindent 14 }}
        {{- range $.Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- with $.Values.networkPolicy.scrapers }}
    - ports: [{port: 9460}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
