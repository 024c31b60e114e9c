{{- $name := printf "%s-worker" (include "feedline.name" .) }}
{{- $labels := include "feedline.labels" (list . "worker") }}
{{- $own := .Values.workers }}
{{- $gpu := $own.gpu.enabled }}
{{- $tls := include "feedline.tlsSecret" . }}
{{- $memory := add $own.bufferMiB $own.cacheMiB $own.otherMiB (ternary (add $own.gpu.hostMiB $own.gpu.marksMiB) 0 $gpu) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    # A pool may hold every card, and then has none to surge onto.
    rollingUpdate: {maxSurge: {{ ternary 0 1 $gpu }}, maxUnavailable: {{ ternary 1 0 $gpu }}}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- include "feedline.scrape" . | nindent 8 }}
    spec:
      {{- include "feedline.workerPod" . | nindent 6 }}
      # On SIGTERM a worker finishes what it was asked for and sends its ranks elsewhere, within 9 s.
      terminationGracePeriodSeconds: 20
      containers:
        - name: worker
          image: {{ include "feedline.workerImage" . | quote }}
          args:
            - worker
            - --coordinator={{ include "feedline.host" . }}:7460
            - --listen=:7461
            # Behind a mesh's proxy, the coordinator does not see the pod's own address.
            - --advertise=$(POD_IP):7461
            - --name=$(POD_NAME)
            {{- if $tls }}
            {{- include "feedline.tlsFlags" . | nindent 12 }}
            - --tls-name={{ include "feedline.host" . }}
            - --coordinator-ca=/tls/ca.crt
            {{- end }}
            - --device={{ ternary "cuda" "cpu" $gpu }}
            - --threads={{ int $own.cpus }}
            - --buffer-bytes={{ int $own.bufferMiB }}MiB
            - --cache-bytes={{ int $own.cacheMiB }}MiB
            {{- if $gpu }}
            - --gpu-memory={{ int $own.gpu.memoryMiB }}MiB
            - --marks-bytes={{ int $own.gpu.marksMiB }}MiB
            {{- end }}
            {{- range $own.dataRoots }}
            - {{ printf "--data-root=%s" . | quote }}
            {{- end }}
            {{- range $own.allowModules }}
            - {{ printf "--allow-module=%s" . | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "feedline.env" . | nindent 12 }}
            {{- include "feedline.workerEnv" . | nindent 12 }}
          envFrom: {{- include "feedline.workerEnvFrom" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7461}
            - {name: metrics, containerPort: 9460}
          resources:
            requests: {cpu: {{ int $own.cpus }}, memory: {{ $memory }}Mi, ephemeral-storage: {{ int $own.scratchMiB }}Mi}
            limits:
              memory: {{ $memory }}Mi
              {{- if $gpu }}
              {{ $own.gpu.resource }}: 1
              {{- end }}
          {{- include "feedline.container" . | nindent 10 }}
          volumeMounts:
            {{- include "feedline.workerMounts" . | nindent 12 }}
            {{- if $tls }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "feedline.workerVolumes" . | nindent 8 }}
        {{- with $tls }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics: {{ toJson $own.autoscaling.metrics }}
  behavior:
    # Trainers pause to validate and to save, and a worker that goes takes its cache along.
    scaleDown: {stabilizationWindowSeconds: 600}
{{- end }}
