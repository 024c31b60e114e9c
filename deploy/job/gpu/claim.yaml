# Needs Kubernetes 1.34 and NVIDIA's DRA driver. `nvidia.com/gpu` gives a card to one container only.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: train-card
spec:
  spec:
    devices:
      requests:
        - name: card
          exactly: {deviceClassName: gpu.nvidia.com}
