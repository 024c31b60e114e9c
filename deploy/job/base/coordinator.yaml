# It keeps no state: after a restart, the ranks tell it of their job and its moves again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: train-coordinator
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: train-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: train-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: coordinator
          image: feedline:cpu
          args: [coordinator, "--listen=:7460", "--health-listen=:7470", "--metrics-listen=0.0.0.0:9460"]
          env:
            - name: FEEDLINE_TOKEN
              valueFrom: {secretKeyRef: {name: feedline, key: token}}
            - name: FEEDLINE_WORKER_TOKEN
              valueFrom: {secretKeyRef: {name: feedline, key: worker-token}}
            - name: FEEDLINE_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: feedline, key: admin-token}}
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: metrics, containerPort: 9460}
          readinessProbe:
            grpc: {port: 7470}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 7470, service: liveness}
            initialDelaySeconds: 20
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: train-coordinator
spec:
  selector: {app.kubernetes.io/name: train-coordinator}
  ports:
    - {name: grpc, port: 7460}
