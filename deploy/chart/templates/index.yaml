{{- define "feedline.indexJob" -}}
{{- $own := .Values.index -}}
completionMode: Indexed
completions: {{ int $own.parts }}
parallelism: {{ int $own.parallelism }}
# A part that has no try left fails the Job, but only once the others have ended.
backoffLimitPerIndex: {{ int $own.retries }}
podFailurePolicy:
  rules:
    # An eviction is not the part's fault, and so does not use up a try.
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
template:
  metadata:
    labels: {{- include "feedline.labels" (list . "index") | nindent 6 }}
  spec:
    {{- include "feedline.workerPod" . | nindent 4 }}
    restartPolicy: Never
    containers:
      - name: index
        image: {{ include "feedline.workerImage" . | quote }}
        args:
          - index
          - {{ $own.pipelinePath | default "/pipeline/pipeline.yaml" | quote }}
          # The Job's controller gives each pod this variable.
          - --part=$(JOB_COMPLETION_INDEX)/{{ int $own.parts }}
          - {{ printf "--shared-index=%s" .Values.sharedIndex | quote }}
          - --threads={{ int $own.cpus }}
        env: {{- include "feedline.workerEnv" . | nindent 10 }}
        envFrom: {{- include "feedline.workerEnvFrom" . | nindent 10 }}
        resources:
          requests: {cpu: {{ int $own.cpus }}, memory: {{ int $own.memoryMiB }}Mi, ephemeral-storage: {{ int .Values.workers.scratchMiB }}Mi}
          limits: {memory: {{ int $own.memoryMiB }}Mi}
        {{- include "feedline.confined" . | nindent 8 }}
        volumeMounts:
          {{- include "feedline.workerMounts" . | nindent 10 }}
          {{- if $own.pipeline }}
          - {name: pipeline, mountPath: /pipeline, readOnly: true}
          {{- end }}
    volumes:
      {{- include "feedline.workerVolumes" . | nindent 6 }}
      {{- if $own.pipeline }}
      - name: pipeline
        configMap: {name: {{ include "feedline.pipelineMap" . }}}
      {{- end }}
{{- end }}

{{/* Named by its content, so that all the parts of one Job read the same pipeline. */}}
{{- define "feedline.pipelineMap" -}}
{{ include "feedline.name" . }}-pipeline-{{ sha256sum .Values.index.pipeline | trunc 8 }}
{{- end }}

{{- /* A release that is upgraded with --reuse-values has no `index`. */}}
{{- if (.Values.index).enabled }}
{{- if not .Values.sharedIndex }}
{{- fail "index.enabled needs sharedIndex, where the Job puts the pieces" }}
{{- end }}
{{- if eq (empty .Values.index.pipeline) (empty .Values.index.pipelinePath) }}
{{- fail "index.enabled needs either index.pipeline or index.pipelinePath" }}
{{- end }}
{{- $labels := include "feedline.labels" (list . "index") }}
{{- $spec := include "feedline.indexJob" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so an upgrade that changes it makes a new one. The name leaves room for
  # the part's number in a pod's host name.
  name: {{ include "feedline.name" . | trunc 40 | trimSuffix "-" }}-index-{{ sha256sum (print .Release.Name $spec) | trunc 8 }}
  labels: {{- $labels | nindent 4 }}
spec: {{- $spec | nindent 2 }}
{{- with .Values.index.pipeline }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "feedline.pipelineMap" $ }}
  labels: {{- $labels | nindent 4 }}
data:
  pipeline.yaml: {{ toJson . }}
{{- end }}
{{- end }}
