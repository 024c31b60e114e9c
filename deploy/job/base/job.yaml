# Gives the pods the names train-0.train and train-1.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # These two and --nnodes are the number of ranks.
  completions: 2
  parallelism: 2
  # A failed trainer gets a new pod, this many times. When one has no try left, the Job ends.
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  # Never two pods of one rank at once.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: train
      # With OnFailure, each restart of a sidecar would count as a failure of the Job.
      restartPolicy: Never
      automountServiceAccountToken: false
      # Those variables could pass for Feedline's own.
      enableServiceLinks: false
      initContainers:
        # A native sidecar: it is ready before the trainer starts, and is stopped after it ends.
        - name: feedline
          image: feedline:cpu
          restartPolicy: Always
          args:
            - worker
            - --coordinator=train-coordinator:7460
            - --listen=:7461
            # Behind a mesh's proxy, the coordinator does not see the pod's own address.
            - --advertise=$(POD_IP):7461
            - --health-listen=:7470
            - --metrics-listen=0.0.0.0:9460
            - --data-root=/data
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: FEEDLINE_DEVICE, value: cpu}
            - {name: FEEDLINE_BUFFER_BYTES, value: 2GiB}
            - name: FEEDLINE_THREADS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
            - name: FEEDLINE_TOKEN
              valueFrom: {secretKeyRef: {name: feedline, key: token}}
            - name: FEEDLINE_WORKER_TOKEN
              valueFrom: {secretKeyRef: {name: feedline, key: worker-token}}
          ports:
            - {name: metrics, containerPort: 9460}
          startupProbe:
            grpc: {port: 7470}
            periodSeconds: 1
            failureThreshold: 180
          livenessProbe:
            grpc: {port: 7470, service: liveness}
            timeoutSeconds: 5
          resources:
            # The buffers, which hold the batches that the trainer maps, and 1Gi for all else.
            requests: {cpu: "8", memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      containers:
        # Your image: torch, Feedline with no extra, and a script such as torch_classifier.py.
        # It needs neither the data nor a larger /dev/shm.
        - name: trainer
          image: trainer:1
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(INDEX)
            - --master-addr=train-0.train
            - train.py
            - /data
            - --job=train
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: FEEDLINE_ADDRESS, value: "train-coordinator:7460"}
            - name: FEEDLINE_TOKEN
              valueFrom: {secretKeyRef: {name: feedline, key: token}}
          resources:
            requests: {cpu: "2", memory: 8Gi}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: training-data, readOnly: true}
        - {name: scratch, emptyDir: {}}
