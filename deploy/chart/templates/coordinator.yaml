{{- $name := printf "%s-coordinator" (include "feedline.name" .) }}
{{- $labels := include "feedline.labels" (list . "coordinator") }}
{{- $own := .Values.coordinator }}
{{- $tls := include "feedline.tlsSecret" . }}
{{- $replicated := gt (int $own.replicas) 1 }}
{{- if and $replicated (not $own.etcd.url) }}
{{- fail "coordinator.replicas over 1 needs coordinator.etcd.url, where they elect a leader" }}
{{- end }}
{{- if and $own.etcd.url $own.persistence.enabled }}
{{- fail "set coordinator.etcd.url or coordinator.persistence.enabled, not both" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  {{- if $replicated }}
  # Callers must learn of a new replica, through DNS caches of 30 s, before the next one goes.
  minReadySeconds: 35
  {{- end }}
  strategy:
    # With no election, two must never run at once.
    type: {{ if $replicated }}RollingUpdate{{ else }}Recreate{{ end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- include "feedline.scrape" . | nindent 8 }}
    spec:
      {{- include "feedline.pod" (list . $own) | nindent 6 }}
      securityContext: {fsGroup: 65532}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: coordinator
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          args:
            - coordinator
            - --listen=:7460
            {{- if $tls }}
            {{- include "feedline.tlsFlags" . | nindent 12 }}
            {{- end }}
            {{- if $own.etcd.url }}
            - {{ printf "--state=%s" $own.etcd.url | quote }}
            {{- else if $own.persistence.enabled }}
            - --state=/state
            {{- end }}
            {{- if $own.etcd.tlsSecret }}
            - --etcd-ca=/etcd/ca.crt
            - --etcd-cert=/etcd/tls.crt
            - --etcd-key=/etcd/tls.key
            {{- end }}
          env:
            {{- include "feedline.env" . | nindent 12 }}
            {{- include "feedline.token" (list . "admin-token") | nindent 12 }}
            {{- with $own.etcd.userSecret }}
            - name: FEEDLINE_ETCD_USER
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
            - name: FEEDLINE_ETCD_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: metrics, containerPort: 9460}
          resources: {{ toJson $own.resources }}
          {{- include "feedline.container" . | nindent 10 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if $tls }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $own.persistence.enabled }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if $own.etcd.tlsSecret }}
            - {name: etcd, mountPath: /etcd, readOnly: true}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        {{- with $tls }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if $own.persistence.enabled }}
        - name: state
          persistentVolumeClaim: {claimName: {{ $name }}}
        {{- end }}
        {{- if $own.etcd.tlsSecret }}
        - name: etcd
          secret: {secretName: {{ $own.etcd.tlsSecret | quote }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  # Callers learn every replica's address and try them all. Only the leader listens.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 7460}
{{- if $own.persistence.enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $own.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: 1Gi}
{{- end }}
{{- if $replicated }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
