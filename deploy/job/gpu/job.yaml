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
            - {name: FEEDLINE_MARKS_BYTES, value: 1GiB}
          resources:
            claims: [{name: card}]
            # 2Gi more: one for CUDA and its staging buffers, and one for the kept marks.
            requests: {cpu: "4", memory: 5Gi}
            limits: {memory: 5Gi}
      containers:
        - name: trainer
          resources:
            claims: [{name: card}]
