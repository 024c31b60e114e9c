{{- if not .Values.existingSecret }}
{{- $name := include "feedline.secret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- range list "token" "worker-token" "admin-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 32 | b64enc) }}
  {{- end }}
{{- end }}
