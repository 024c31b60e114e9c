apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      resourceClaims:
        - {name: card, resourceClaimTemplateName: train-card}
      initContainers:
        - name: feedline
          image: feedline:cuda
          env:
            - {name: FEEDLINE_DEVICE, value: cuda}
            - {name: FEEDLINE_GPU_MEMORY, value: 1GiB}
          resources:
            claims: [{name: card}]
            # 1Gi more, for CUDA's libraries.
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 4Gi}
      containers:
        - name: trainer
          resources:
            claims: [{name: card}]
