image:
  repository: feedline
  # Workers with a GPU run cudaTag.
  tag: cpu
  cudaTag: cuda
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the keys token, worker-token and admin-token. If empty, one is made and kept.
# Give your own where the chart is only rendered, as by Argo CD, or each rendering has new tokens.
existingSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes. The certificate needs one name,
  # RELEASE-coordinator.NAMESPACE, which the workers answer to as well. Pods read it as they start.
  secret: ""
  # Every caller then needs a certificate from that authority, so this one must allow client auth.
  mutual: false

logLevel: info

# Where all the workers find the index's pieces: a URL such as s3://bucket/index, or a folder. A
# folder must be in /indexes, with workers.indexClaim, or in one of workers.volumeMounts.
sharedIndex: ""

coordinator:
  # More than one needs etcd.
  replicas: 1
  etcd:
    # Such as etcds://etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379/feedline
    url: ""
    # A Secret with ca.crt, tls.crt and tls.key.
    tlsSecret: ""
    # A Secret with username and password, if etcd has users.
    userSecret: ""
  # With no etcd: keep the state on a volume. With neither, ranks rebuild their jobs after a
  # restart, and only pins and drains are lost.
  persistence:
    enabled: false
    storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

workers:
  replicas: 2
  # Both its threads and its request. One process is best with up to 8.
  cpus: 8
  # The memory limit is the sum of these three.
  bufferMiB: 2048
  cacheMiB: 0
  otherMiB: 1024
  # Local disk, for indexes and for what was read from S3.
  scratchMiB: 5120
  gpu:
    enabled: false
    resource: nvidia.com/gpu
    memoryMiB: 1024
    # These two are added to the memory limit. The first is for CUDA and its staging buffers.
    hostMiB: 1024
    # For the seek marks of JPEGs that have no index. They take about 5% of the files' size.
    marksMiB: 1024
  # What trainers may read: folders, and s3://, gs://, az://, https:// or hf:// prefixes.
  dataRoots: [/data]
  # A claim to mount, read-only, at /data. Use `volumes` for anything else.
  dataClaim: ""
  # A claim for the indexes, which all workers then share. Fill it by `feedline index` in any one.
  # The cache of S3 goes there too, and is best turned off on a network file system. It sets the
  # pod's fsGroup, which changes the group of every claim in `volumes` that is not readOnly.
  indexClaim: ""
  volumes: []
  volumeMounts: []
  allowModules: []
  # Any other flag, by its variable, such as FEEDLINE_DISK_CACHE_BYTES.
  env: {}
  # Secrets whose keys become variables, such as AWS_ACCESS_KEY_ID.
  envSecrets: []
  serviceAccountName: ""
  runtimeClassName: ""
  # Such as runAsUser or supplementalGroups, for data that user 65532 cannot read.
  podSecurityContext: {}
  nodeSelector: {}
  tolerations: []
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 16
    # A GPU pool needs a metric of its own, such as the rate of feedline_worker_stage_seconds_total.
    metrics:
      - type: Resource
        resource:
          name: cpu
          target: {type: Utilization, averageUtilization: 75}
  maxUnavailable: 1

# An Indexed Job that builds the pieces in sharedIndex, with a pod for each part. It has the workers'
# image, volumes, variables, service account, security context and nodes, but takes no GPU.
index:
  enabled: false
  # The text of a pipeline file, as from --set-file. Its paths must be absolute, or URLs.
  pipeline: ""
  # Or the path of a pipeline file in the image or on one of the workers' volumes.
  pipelinePath: ""
  parts: 16
  # How many parts run at once.
  parallelism: 16
  # How often each part is tried again. Evictions do not count.
  retries: 3
  # For each pod.
  cpus: 4
  memoryMiB: 4096

networkPolicy:
  enabled: true
  # Who may train and administer, and who may scrape.
  clients:
    - podSelector: {}
  scrapers:
    - namespaceSelector: {}

# A ConfigMap that Grafana's sidecar picks up.
dashboard:
  enabled: false
