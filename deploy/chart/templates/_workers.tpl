{{/* What the index's Job has in common with the workers, so that it reads the data as they do. */}}

{{- define "feedline.workerImage" -}}
{{ .Values.image.repository }}:{{ ternary .Values.image.cudaTag .Values.image.tag .Values.workers.gpu.enabled }}
{{- end }}

{{- define "feedline.workerPod" -}}
{{- $own := .Values.workers }}
{{- /* A new volume belongs to root. */}}
{{- $writable := ternary (dict) (dict "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch") (empty $own.indexClaim) }}
{{- include "feedline.pod" (list . $own) }}
serviceAccountName: {{ $own.serviceAccountName | default "default" | quote }}
securityContext: {{ toJson (mergeOverwrite $writable ($own.podSecurityContext | default dict)) }}
{{- with $own.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* A folder on a pod's own disk would be lost with the pod, and shared with no other. */}}
{{- define "feedline.sharedIndex" -}}
{{- $place := .Values.sharedIndex | default "" }}
{{- $found := or (empty $place) (contains "://" $place) (and .Values.workers.indexClaim (hasPrefix "/indexes/" (printf "%s/" $place))) }}
{{- range .Values.workers.volumeMounts }}
{{- $found = or $found (hasPrefix (printf "%s/" (trimSuffix "/" .mountPath)) (printf "%s/" $place)) }}
{{- end }}
{{- if not $found }}
{{- fail "sharedIndex must be a URL, or a folder in /indexes with workers.indexClaim, or one in workers.volumeMounts" }}
{{- end }}
{{- $place }}
{{- end }}

{{- define "feedline.workerEnv" -}}
{{- if .Values.workers.indexClaim }}
- {name: FEEDLINE_INDEX_DIR, value: /indexes}
{{- end }}
{{- with include "feedline.sharedIndex" . }}
- {name: FEEDLINE_SHARED_INDEX, value: {{ quote . }}}
{{- end }}
{{- range $key, $value := .Values.workers.env }}
- {name: {{ quote $key }}, value: {{ quote $value }}}
{{- end }}
{{- end }}

{{- define "feedline.workerEnvFrom" -}}
{{- range .Values.workers.envSecrets }}
- secretRef: {name: {{ quote . }}}
{{- end }}
{{- end }}

{{/* Not empty if /data is the only root and has no volume. A worker needs its roots to exist. */}}
{{- define "feedline.lacksData" -}}
{{- $own := .Values.workers }}
{{- if and (eq (join "," $own.dataRoots) "/data") (not $own.dataClaim) (not $own.volumeMounts) }}true{{ end }}
{{- end }}

{{- define "feedline.workerMounts" -}}
- {name: scratch, mountPath: /tmp}
{{- if or .Values.workers.dataClaim (include "feedline.lacksData" .) }}
- {name: data, mountPath: /data, readOnly: true}
{{- end }}
{{- if .Values.workers.indexClaim }}
- {name: indexes, mountPath: /indexes}
{{- end }}
{{- range .Values.workers.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "feedline.workerVolumes" -}}
- {name: scratch, emptyDir: {}}
{{- if .Values.workers.dataClaim }}
- name: data
  persistentVolumeClaim: {claimName: {{ quote .Values.workers.dataClaim }}, readOnly: true}
{{- else if include "feedline.lacksData" . }}
- {name: data, emptyDir: {}}
{{- end }}
{{- with .Values.workers.indexClaim }}
- name: indexes
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- range .Values.workers.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
